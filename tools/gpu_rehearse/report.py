"""What the rehearsal found, and which limits that passes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tools.gpu_rehearse.compiler import Compiled, aim_at, compile_launch
from tools.gpu_rehearse.cuda import CARDS
from tools.gpu_rehearse.instructions import per_weight
from tools.gpu_rehearse.launches import Launch
from tools.gpu_rehearse.steps import BATCHES, MODELS, Step
from tools.tables import print_table

MAX_LAUNCHES = {"27b": 650}
"""In the target's step for one request, plain or with a chain. Torch's own kernels count."""
MAX_ROUND_BYTES = {"8b": 1.13}
"""Of a round with one chain, in plain steps."""
MAX_INSTRUCTIONS = {"Q4_K": 5, "Q6_K": 8}
"""For each weight, in a batch of up to 16 rows."""


@dataclass
class Report:
    steps: dict[tuple[str, int], dict[str, Step]] = field(default_factory=dict)
    kernels: dict[tuple[str, int], dict[Compiled, bool]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    """For each form of a kernel, whether a graph holds it, which puts it on the decode path."""
    instructions: dict[tuple[str, int], dict[int, float]] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def add(self, model: str, architecture: int, steps: Sequence[Step], kernels: str) -> None:
        """Compiles the launches of those kernels whose names match."""
        self.steps[model, architecture] = {step.name: step for step in steps}
        self.compile([launch for step in steps for launch in step.launches], architecture, kernels)

    def compile(self, launches: Sequence[Launch], architecture: int, kernels: str) -> None:
        broken = set()
        for launch in launches:
            if launch.triton and re.search(kernels, launch.name) and launch.name not in broken:
                try:
                    compiled = compile_launch(launch, architecture)
                except Exception as error:  # Triton's errors have no common class.
                    broken.add(launch.name)
                    self.failures.append(
                        f"{launch.name} fails to compile for sm_{architecture}: {error}"
                    )
                    continue
                forms = self.kernels[launch.name, architecture]
                forms[compiled] = forms.get(compiled, False) or launch.graphed

    def count_instructions(
        self, architecture: int, kinds: Sequence[str], sizes: Sequence[int]
    ) -> None:
        """For batches of these sizes."""
        aim_at(architecture)
        for kind in kinds:
            self.instructions[kind, architecture] = {rows: per_weight(kind, rows) for rows in sizes}

    def faults(self) -> Iterator[str]:
        yield from self.failures
        for (kind, architecture), counts in self.instructions.items():
            if (most := max(counts.values())) > MAX_INSTRUCTIONS.get(kind, most):
                limit = MAX_INSTRUCTIONS[kind]
                yield f"{kind} on sm_{architecture}: {most:.2f} instructions, over {limit}"
        for (name, architecture), forms in self.kernels.items():
            for form, graphed in forms.items():
                where = f"{name} ({form.constants}) on sm_{architecture}"
                if graphed and form.spilled:
                    yield f"{where} spills {form.spilled} bytes on the decode path"
                if form.shared > CARDS[architecture].shared_kib * 1024:
                    yield f"{where} needs {form.shared} bytes of shared memory"
        for (model, architecture), steps in self.steps.items():
            where = f"{model} on sm_{architecture}"
            for step in steps.values():
                if step.name in BATCHES and step.captures:
                    yield f"{where}: {step.name} needs a graph that the warm-up does not capture"
                limited = model in MAX_LAUNCHES and step.name in ("plain", "chain")
                if limited and (count := step.target_launches) > MAX_LAUNCHES[model]:
                    yield f"{where}: {step.name} has {count} launches, over {MAX_LAUNCHES[model]}"
            if model in MAX_ROUND_BYTES and {"plain", "chain"} <= set(steps):
                ratio = steps["chain"].bytes_read / steps["plain"].bytes_read
                if ratio > (most := MAX_ROUND_BYTES[model]):
                    yield f"{where}: a round reads {ratio:.3f} plain steps, over {most}"

    def print(self, details: bool) -> None:
        header = ["Model", "Card", "Step", "Target's launches", "Drafter's", "Waits", "GB read"]
        print_table("Steps", [*header, "In plain steps", "GB of intermediates"], self._step_rows())
        header = ["Kernel", "Card", "Forms", "Registers", "Spilled, decode", "Spilled, prompts"]
        print_table("Kernels, at their worst", [*header, "Shared KiB"], self._kernel_rows())
        rows = (
            (kind, f"sm_{architecture}", size, f"{count:.2f}")
            for (kind, architecture), counts in self.instructions.items()
            for size, count in counts.items()
        )
        print_table("Instructions a weight", ["Format", "Card", "Rows", "Instructions"], rows)
        if details:
            header = ["Kernel", "Card", "Registers", "Spilled", "Shared", "Constants"]
            forms = ((*key, *form) for key, its in sorted(self.kernels.items()) for form in its)
            print_table("Every form", header, forms)
            header = ["Model", "Card", "Step", "Kernel", "Launches", "MB read", "Intermediates"]
            print_table("Launches by kernel", header, self._launch_rows())

    def _step_rows(self) -> Iterator[Sequence[object]]:
        for (model, architecture), steps in self.steps.items():
            for step in steps.values():
                (name, launches, read, waits, _), own = step, step.target_launches
                if name == "warm-up":
                    continue
                ratio = f"{read / steps['plain'].bytes_read:.3f}" if "plain" in steps else ""
                sizes = f"{read / 1e9:.2f}", ratio, f"{step.intermediate_bytes / 1e9:.2f}"
                keys = MODELS[model].pair.keys
                if "num_experts" in keys or "num_local_experts" in keys:  # It depends on routing.
                    sizes = "", "", sizes[2]
                where = model, f"sm_{architecture}", name
                yield *where, own, len(launches) - own, waits, *sizes

    def _kernel_rows(self) -> Iterator[Sequence[object]]:
        for (name, architecture), forms in sorted(self.kernels.items()):
            spills = (
                max((form.spilled for form in forms if forms[form] == graphed), default="")
                for graphed in (True, False)
            )
            registers, shared = max(f.registers for f in forms), max(f.shared for f in forms)
            yield name, f"sm_{architecture}", len(forms), registers, *spills, -(-shared // 1024)

    def _launch_rows(self) -> Iterator[Sequence[object]]:
        for key, steps in self.steps.items():
            for step in steps.values():
                for name, count in Counter(each.name for each in step.launches).most_common():
                    its = [each[1:3] for each in step.launches if each.name == name]
                    sizes = (round(sum(column) / 1e6) for column in zip(*its, strict=True))
                    yield *key, step.name, name, count, *sizes
