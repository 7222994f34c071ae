"""The memory of `fastbatch report` on files of 5 GB."""

import json
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import sets

pytestmark = pytest.mark.timeout(1800)
BYTES = 5 * 10**9
# The peak that the system reports for a child starts at its parent's.
REPORT = """
import sys
from fastbatch.cli.main import main
status = main(["report", *sys.argv[1:], "--json"])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(status)
"""


def chats(path):
    lines = (sets.DATA / "instruct" / "oasst_chat_a.jsonl").read_bytes()
    with path.open("wb") as file:
        file.writelines([lines] * (copies := BYTES // len(lines) + 1))
    return copies * len(lines.splitlines())


def token_ids(path):
    """QNLI's lengths, so that there are many rows."""
    offsets = np.append(0, np.resize(sets.token_lengths("QNLI"), 1_000_000).cumsum()).astype(np.int32)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(offsets, np.arange(offsets[-1], dtype=np.int32))})
    with pyarrow.parquet.ParquetWriter(path, table.schema, compression="none", use_dictionary=False) as writer:
        for _ in range(copies := BYTES // table.nbytes + 1):
            writer.write_table(table)
    return copies * len(table)


@pytest.mark.parametrize(("write", "name"), [(chats, "chats.jsonl"), (token_ids, "ids.parquet")])
def test_five_gigabytes(note, tmp_path, write, name):
    rows = write(path := tmp_path / name)
    run = subprocess.run([sys.executable, "-c", REPORT, path], capture_output=True, text=True)
    path.unlink()
    assert json.loads(run.stdout)["rows"] == rows
    note(f"report on 5 GB: {rows:,} rows in {name}", "MB at the peak", int(run.stderr.split()[-1]) * 1024 / 1e6)
