"""The real Weights & Biases client in its offline mode, and a reader of the file that it writes."""

import contextlib
import json
import os
import struct
from unittest import mock

import pytest

_LOOPBACK = "http://127.0.0.1:9"
_BLOCK_BYTES = 32768
# The file starts with a header of this size, and so does each chunk: checksum, length and kind.
_HEADER = struct.Struct("<IHB")
_WHOLE, _LAST = 1, 4


@contextlib.contextmanager
def offline_wandb(home):
    """Keeps the client's files in `home`, and all of its addresses on this machine."""
    settings = {
        "MODE": "offline",
        "BASE_URL": _LOOPBACK,
        "ERROR_REPORTING": "false",
        # Its system monitor would ask a cloud's metadata server about the machine.
        "X_DISABLE_META": "true",
        "X_DISABLE_STATS": "true",
        "X_DISABLE_MACHINE_INFO": "true",
        "X_STATS_COREWEAVE_METADATA_BASE_URL": _LOOPBACK,
        "CONSOLE": "off",
        **dict.fromkeys(("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"), str(home)),
    }
    environment = {key: x for key, x in os.environ.items() if not key.startswith("WANDB_")}
    environment |= {f"WANDB_{key}": value for key, value in settings.items()}
    with mock.patch.dict(os.environ, environment, clear=True):
        wandb = pytest.importorskip("wandb")
        found = wandb.Settings()
        found.update_from_env_vars(os.environ)
        assert found.mode == "offline" and not wandb.env.error_reporting_enabled()
        assert found.base_url == found.x_stats_coreweave_metadata_base_url == _LOOPBACK
        assert found.x_disable_meta and found.x_disable_stats and found.x_disable_machine_info
        try:
            yield
        finally:
            wandb.teardown()


def read_offline_run(folder):
    """Returns the record that describes the one run under `folder`, and its values by step."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(map(Record.FromString, _messages(file.read_bytes())))
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in (record.history for record in records if record.HasField("history"))
    ]
    run = next(record.run for record in records if record.HasField("run"))
    return run, {row["_step"]: row for row in rows}


def _messages(data):
    """The file is a LevelDB log, which cuts a message into chunks where it crosses a block."""
    message, at = b"", _HEADER.size
    while at < len(data):
        if (room := -at % _BLOCK_BYTES) and room < _HEADER.size:
            at += room
            continue
        _, length, kind = _HEADER.unpack_from(data, at)
        at += _HEADER.size + length
        message += data[at - length : at]
        if kind in (_WHOLE, _LAST):
            yield message
            message = b""
