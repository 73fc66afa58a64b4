"""Prints docs/settings.md from the settings' one definition: `python -m tools.settings_page`."""

from typing import Literal, get_args, get_origin

from paceline.config import Settings

_INTRODUCTION = """\
# Settings

Give a setting on the command line with dashes, or under `args` in a [config file](deploying.md)
with underscores. `model` is the command's first argument. This prints a config file:

```sh
paceline config --max-model-len 4096 --no-enable-prefix-caching
```

The *target* is the model that you serve, and the *drafter* guesses its next tokens.
[Serving](serving.md#terms) defines the other terms. `paceline generate`, `paceline bench` and `LLM`
run without Ray, so they take the settings down to `tensor_parallel_size`, except
`served_model_name` and `max_queued_requests`. Of the three, only `LLM` takes `lora_modules`.

<!-- Written by `python -m tools.settings_page` from cluster/paceline/config.py. -->
"""

# Each section, by its first setting.
_SECTIONS = {
    "model": "Model",
    "drafter": "Drafter",
    "learn": "Learning",
    "dtype": "Precision",
    "max_model_len": "Batching and memory",
    "enforce_eager": "Execution",
    "placement": "Replicas and autoscaling",
    "target_gpus": "GPUs and nodes",
    "allowed_origins": "Access and logging",
}


def page() -> str:
    rows = []
    for name, field in Settings.model_fields.items():
        if name in _SECTIONS:
            rows.append(f"\n## {_SECTIONS[name]}\n\n| Setting | Meaning |\n|---|---|\n")
        sentences = [field.description or ""]
        if get_origin(field.annotation) is Literal:
            sentences.append(f"One of {', '.join(f'`{v}`' for v in get_args(field.annotation))}.")
        if field.default is not None:
            sentences.append(f"Default: `{str(field.default).lower()}`.")
        rows.append(f"| `{name}` | {' '.join(sentences)} |\n")
    return _INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")
