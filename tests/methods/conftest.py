import pytest

from sas.testing.fixture import generate_fixture_images


@pytest.fixture(scope="session")
def fixture_images(tmp_path_factory):
    return generate_fixture_images(tmp_path_factory.mktemp("fixture_images"))
