"""Keeping a private Ray on this machine.

Left to its defaults, Ray finds its address through a public DNS server, probes cloud metadata
services, reports usage, and listens on every interface.
"""

import os
import site
from pathlib import Path

from huggingface_hub import constants as hub

LOOPBACK = "127.0.0.1"


def private_ray_environment(folder: Path) -> dict[str, str]:
    """Variables to set before Ray is imported. Ray keeps all its files in `folder`."""
    # Only the presence of this file in HOME stops the metadata probes.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "RAY_TMPDIR": str(folder),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Means loopback, on Linux too.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled://",
        "RAY_GRAFANA_HOST": "DISABLED",
        "no_grpc_proxy": LOOPBACK,  # Or calls between replicas would follow `http_proxy`.
        # These would otherwise move with HOME.
        "PYTHONUSERBASE": site.getuserbase(),
        "HF_HOME": hub.HF_HOME,
        "TRITON_HOME": os.environ.get("TRITON_HOME", str(Path.home())),
    }


def confine_replica() -> None:
    """On a loopback node, make the gRPC server of this replica listen there and not on `[::]`.

    Serve has no setting for it, and starts that server just after the replica's constructor.
    """
    import ray
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == LOOPBACK:
        add_port = vars(replica)["add_port_to_grpc_server"]
        vars(replica)["add_port_to_grpc_server"] = lambda server, address: add_port(
            server, address.replace("[::]", LOOPBACK)
        )
