"""The repository's own shape."""

import subprocess
import sys

from tests.support import ROOT


def test_kernels_folder_is_not_a_package():
    """It would shadow Hugging Face's `kernels`, which transformers imports."""
    assert not (ROOT / "kernels" / "__init__.py").exists()


def imported_with(*modules):
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_launcher_ingress_and_router_do_without_torch():
    assert "torch" not in imported_with(
        "paceline.cli", "paceline.app", "paceline.deployments.launch"
    )


def test_gpu_check_needs_no_serving_library():
    loaded = imported_with("tools.gpu_check.__main__", "tools.gpu_check.timings", "tests.support")
    assert {"ray", "llguidance", "prometheus_client", "fastapi", "transformers"}.isdisjoint(loaded)


def test_nothing_imports_ray_before_it_is_confined():
    modules = (
        "paceline.cli",
        "paceline.serving.local",
        "paceline.commands.support.training",
        "paceline.deployments.launch",
    )
    assert "ray" not in imported_with(*modules)
