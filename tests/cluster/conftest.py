import pytest

ON_RAY = pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.long])


@pytest.fixture(scope="module", params=["in-process", ON_RAY])
def serve(request):
    """The kind of server to start. Whatever uses it is tested without Ray, and on a cluster."""
    from tests.cluster.harness import Server
    from tests.cluster.on_ray import RayServer

    return RayServer if request.param == "ray" else Server
