import os
import sys

# In the environment, so that the programs that tests start have them too.
# The tests' time goes on compiling. `make test-optimised` turns the optimisations back on.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Workers share a GPU.
os.environ["MPLBACKEND"] = "Agg"
os.environ["KERAS_BACKEND"] = "jax"

import hypothesis
import jax
import pytest

# JAX 0.10 compiles much faster with XLA's older code generator. Later versions reject the flag.
if os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] == "1" and jax.__version_info__ < (0, 11):
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
# Four virtual devices, which stand in when the default back end has fewer.
jax.config.update("jax_num_cpu_devices", 4)
if jax.config.jax_platforms and "cpu" not in jax.config.jax_platforms.split(","):
    jax.config.update("jax_platforms", f"{jax.config.jax_platforms},cpu")
# The tolerances are those of float32, and by default an accelerator multiplies with fewer bits.
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile("seeded", deadline=None, derandomize=True, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def on_cpu():
    """For a test of a CPU's budgets or of what its compiler does."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def strict():
    """Makes implicit broadcasting and dtype promotion errors."""
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if "matplotlib.pyplot" in sys.modules:
        sys.modules["matplotlib.pyplot"].close("all")
