import pytest


@pytest.fixture(autouse=True)
def _compile_quickly(request):
    if not request.node.get_closest_marker("slow"):
        request.getfixturevalue("quick_compile")
