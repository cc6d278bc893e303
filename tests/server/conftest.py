import warnings

import pytest

from tests.support.agent_model import PIECES, write_agent
from tests.support.serving import serving


@pytest.fixture(autouse=True)
def old_endpoint():
    """The client says this of /v1/completions, which editors still use."""
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)


@pytest.fixture(scope="module")
def server(olmoe):
    with serving(olmoe) as caller:
        yield caller


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    """A server whose model thinks, speaks and calls two tools, and answers once it has their results."""
    with serving(write_agent(tmp_path_factory.mktemp("agent"), PIECES)) as caller:
        yield caller
