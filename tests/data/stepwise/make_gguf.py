"""The GGUF copies, by llama.cpp's own converter. The one argument is a checkout of llama.cpp."""

import sys
from pathlib import Path

HERE, LLAMA_CPP = Path(__file__).parent, Path(sys.argv[1])
sys.path[:0] = [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py")]


def convert(source, out, *options):
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # It knows tokenizers by a hash, and these were made for the fixtures.
    TextModel.get_vocab_base_pre = lambda *_: "qwen2"
    sys.argv[1:] = map(str, [source, "--outfile", out, "--outtype", "bf16", *options])
    convert_hf_to_gguf.main()


if __name__ == "__main__":
    target = HERE.parent / "golden" / "target"
    for case in (HERE / "eagle3_yuhuili", HERE / "eagle3_speculators"):
        convert(case, case / "model.gguf", "--target-model-dir", target)
    moe = HERE.parent / "golden-targets" / "qwen35moe" / "hf"
    convert(moe, HERE / "mtp_qwen35moe" / "model.gguf")
    convert(moe, HERE / "mtp_qwen35moe" / "mtp-model.gguf", "--mtp")
