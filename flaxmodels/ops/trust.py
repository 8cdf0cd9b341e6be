"""Whether `auto` may use a GPU kernel: only once it has matched the reference on this machine."""

import contextlib
import hashlib
import json
import logging
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import filelock
import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh

from flaxmodels.io.layout import user_cache
from flaxmodels.ops import hopper, trials
from flaxmodels.ops.device import compute_capability, local_device, target_device
from flaxmodels.ops.trials import Verdict

logger = logging.getLogger(__name__)

# Our attention, our projections and norm, and cuDNN's attention.
KERNELS = ("hopper", "fused", "cudnn")
FIRST_USE_SECONDS = 55

# A crash or a hang may be due to a busy machine, so its verdict lapses.
_INCONCLUSIVE_SECONDS = 3600
_SOURCES = ("ops/**/*.py", "layers/rope.py", "diagnosis/first_use.py")

# The kernels that passed, by the kind of card. `_agreed` has those that passed on every host.
_trusted: dict[str, set[str]] = {}
_agreed: dict[str, set[str]] = {}


def is_trusted(kernel: str, mesh: AbstractMesh) -> bool:
    """Returns whether `auto` may use `kernel`. The first call on a machine runs the check.

    Args:
        kernel: one of `KERNELS`. Any other kernel needs no check.
        mesh: of the program that is being traced. If it spans hosts, they all take one answer.
    """
    if kernel not in KERNELS:
        return True
    if jax.process_count() > 1 and mesh.size > jax.local_device_count():
        agree_with_other_hosts()
    kind = target_device().device_kind
    return kernel in (_agreed[kind] if kind in _agreed else _trusted_here())


def agree_with_other_hosts() -> None:
    """Leaves out each kernel that any host doubts. All hosts must call this."""
    target = target_device()
    if target.platform != "gpu" or target.device_kind in _agreed or not local_device(target):
        return
    own = _trusted_here()
    flags = np.array([name in own for name in KERNELS])
    # A new thread is outside whatever is being traced, and outside its mesh and named axes.
    with ThreadPoolExecutor(1) as pool:
        passed = pool.submit(multihost_utils.process_allgather, flags).result()
    by_kernel = dict(zip(KERNELS, passed.T, strict=True))
    _agreed[target.device_kind] = {name for name in own if by_kernel[name].all()}
    _say_why(
        {
            name: f"it did not pass on host {by_kernel[name].argmin()}"
            for name in sorted(own - _agreed[target.device_kind])
        }
    )


def check_kernels(seconds: float = 600) -> dict[str, Verdict]:
    """Runs the first-use check anew, for at most `seconds`, and remembers its verdicts.

    Returns:
        A verdict on each kernel that is made for the default device. Only a GPU has any.
    """
    verdicts = _verdicts(seconds, afresh=True)
    _trusted[target_device().device_kind] = _passed(verdicts)
    return verdicts


def _trusted_here() -> set[str]:
    kind = target_device().device_kind
    if kind not in _trusted:
        verdicts = _verdicts(FIRST_USE_SECONDS, afresh=False)
        _say_why({name: each.doubt for name, each in verdicts.items() if each.doubt})
        _trusted[kind] = _passed(verdicts)
    return _trusted[kind]


def _passed(verdicts: dict[str, Verdict]) -> set[str]:
    return {name for name, verdict in verdicts.items() if verdict.doubt is None}


def _say_why(doubts: dict[str, str]) -> None:
    reasons = [
        f"{' and '.join(name for name in doubts if doubts[name] == doubt)} ({doubt})"
        for doubt in dict.fromkeys(doubts.values())
    ]
    if reasons:
        logger.warning(
            f"attention='auto' does without these GPU kernels, and is slower: "
            f"{'; '.join(reasons)}. `flaxmodels doctor` checks them again."
        )


def _verdicts(seconds: float, afresh: bool) -> dict[str, Verdict]:
    """Returns a verdict on each kernel that is made for the target's generation of cards."""
    capability, card = compute_capability(), local_device(target_device())
    wanted = list(KERNELS) if capability == (9, 0) else ["cudnn"] if capability >= (8, 0) else []
    if card is None:
        return dict.fromkeys(wanted, Verdict("this host has no such card to check on"))
    verdicts = {}
    if capability == (9, 0) and (reason := hopper.unavailable("bfloat16")):
        verdicts, wanted = dict.fromkeys(("hopper", "fused"), Verdict(reason)), ["cudnn"]
    if not wanted:
        return verdicts

    with contextlib.ExitStack() as stack:
        try:
            file = user_cache() / "kernels" / f"{_fingerprint(card)}.json"
            file.parent.mkdir(parents=True, exist_ok=True)
            # Of a machine's processes, one runs the check and the others read its verdicts.
            stack.enter_context(filelock.FileLock(file.with_suffix(".lock"), timeout=seconds + 5))
        except (OSError, RuntimeError, subprocess.SubprocessError) as error:
            logger.info(f"The check of the GPU kernels cannot be remembered: {error}")
            return verdicts | trials.run(wanted, card, seconds)
        known = {} if afresh else _remembered(file)
        if missing := [name for name in wanted if name not in known]:
            known |= trials.run(missing, card, seconds)
            with contextlib.suppress(OSError):
                file.write_text(json.dumps(known))
    return verdicts | {name: known[name] for name in wanted}


def _remembered(file: Path) -> dict[str, Verdict]:
    try:
        stored = {name: Verdict(*fields) for name, fields in json.loads(file.read_text()).items()}
        oldest = time.time() - _INCONCLUSIVE_SECONDS
        return {name: x for name, x in stored.items() if x.is_conclusive or x.time > oldest}
    except (OSError, ValueError, TypeError, AttributeError):
        return {}


def _fingerprint(card: jax.Device) -> str:
    """Returns a digest of the cards, their driver, the libraries and the kernels' source."""
    query = ["nvidia-smi", "--query-gpu=uuid,driver_version", "--format=csv"]
    cards = subprocess.run(query, capture_output=True, check=True, text=True, timeout=20).stdout
    libraries = {
        f"{each.name} {each.version}"
        for each in metadata.distributions()
        if re.match("jax|nvidia", each.name or "")
    }
    package = Path(__file__).parents[1]
    sources = [path.read_text() for pattern in _SOURCES for path in sorted(package.glob(pattern))]
    parts = card.device_kind, cards, jax.__version__, sorted(libraries), sources
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
