"""Records as the files of each format."""

import csv
import io
import json

import pyarrow.parquet


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def parquet(records, features=None):
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records, metadata=metadata), buffer)
    return buffer.getvalue().to_pybytes()


def json_lines(*records):
    return "".join(f"{json.dumps(record)}\n" for record in records)


def said(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
