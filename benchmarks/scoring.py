"""Measures the CPU time and the memory that `onnxserve predict` takes for a large table."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from skl2onnx import to_onnx
from sklearn.compose import ColumnTransformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import harness

FORMATS = ("csv", "jsonl", "parquet")
MODELS = ("pipeline", "numbers")
TARGET_CPU_S_PER_MILLION = 15
_TRAINING_ROWS = 2000
# A child starts with its parent's peak, so a small process starts the one that is measured.
_LAUNCHER = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def customers(count: int) -> pd.DataFrame:
    """An id, four columns of numbers and two of text."""
    random = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "id": np.arange(count),
            "age": random.integers(18, 90, count),
            "spend": random.gamma(2, 40, count).round(2),
            "visits": random.poisson(5, count),
            "rating": random.random(count).round(4),
            "city": random.choice(["Oslo", "Lima", "Pune", "São Paulo", "New York"], count),
            "plan": random.choice(["free", "basic", "premium"], count),
        }
    )


def measurements(count: int) -> pd.DataFrame:
    """An id and ten columns of numbers."""
    values = np.random.default_rng(0).normal(size=(count, 10)).round(5)
    return pd.DataFrame(values).add_prefix("x").reset_index(names="id")


def export_models(folder: Path) -> dict[str, Path]:
    """A classifier with an input for each column and a ZipMap, and a regressor with one input."""
    numeric, texts = ["age", "spend", "visits", "rating"], ["city", "plan"]
    table = customers(_TRAINING_ROWS).drop(columns="id")
    table = table.astype(dict.fromkeys(numeric, np.float32) | dict.fromkeys(texts, object))
    columns = ColumnTransformer([("n", StandardScaler(), numeric), ("t", OneHotEncoder(), texts)])
    labels = np.where(table["spend"] > table["age"], "stays", "leaves")
    classifier = make_pipeline(columns, LogisticRegression()).fit(table, labels)
    values = measurements(_TRAINING_ROWS).drop(columns="id").to_numpy(np.float32)
    regressor = LinearRegression().fit(values, values.sum(axis=1))
    models = {"pipeline": to_onnx(classifier, table[:1]), "numbers": to_onnx(regressor, values[:1])}
    for name, model in models.items():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())
    return {name: folder / f"{name}.onnx" for name in models}


def save(table: pd.DataFrame, path: Path) -> None:
    if path.suffix == ".csv":
        table.to_csv(path, index=False)
    elif path.suffix == ".jsonl":
        table.to_json(path, orient="records", lines=True)
    else:
        table.to_parquet(path, row_group_size=100_000)


def ids_in(path: Path) -> np.ndarray:
    if path.suffix == ".jsonl":
        return pd.read_json(path, lines=True)["id"].to_numpy()
    return (pd.read_csv if path.suffix == ".csv" else pd.read_parquet)(path)["id"].to_numpy()


def score(
    server: harness.Running, model: str, source: Path, row_count: int, code: Path | None
) -> tuple[float, float, float]:
    """The command's CPU seconds, the server's, and the command's peak memory in MB."""
    output = source.with_stem("scored")
    command = ["-m", "onnxserve", "predict", server.url, model, source, "--keep=id", "-o", output]
    before_s = server.cpu_s()
    finished = subprocess.run(
        [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, command)],
        env=os.environ | ({"PYTHONPATH": str(code.resolve() / "server")} if code else {}),
        capture_output=True,
        text=True,
    )
    if finished.returncode:
        sys.exit(finished.stderr)
    server_s = server.cpu_s() - before_s
    if not np.array_equal(ids_in(output), np.arange(row_count)):
        sys.exit(f"{output.name} does not have each row once, in order")
    cpu_s, peak_kib = map(float, finished.stdout.split())
    return cpu_s, server_s, peak_kib * 1024 / 1e6


def main() -> None:
    cells = [f"{model}-{name}" for model in MODELS for name in FORMATS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=cells, default=cells, metavar="CELL")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=1, help="how often each is measured")
    parser.add_argument("--against", type=Path, help="another checkout, to measure on CSV too")
    arguments = parser.parse_args()
    harness.require_machine()
    print(f"{arguments.rows:,} rows. The target is {TARGET_CPU_S_PER_MILLION} s for a million.\n")
    print("| Model | Format | Code | `predict`, CPU s | Server, CPU s | `predict`, peak MB |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        models = export_models(Path(scratch))
        with harness.onnxserve(*harness.sources(models), "--workers=1") as server:
            for model, _, name in (cell.partition("-") for cell in arguments.only):
                source = Path(scratch, f"{model}.{name}")
                save((customers if model == "pipeline" else measurements)(arguments.rows), source)
                for code in [
                    None,
                    *[arguments.against] * bool(arguments.against and name == "csv"),
                ]:
                    rounds = [
                        score(server, model, source, arguments.rows, code)
                        for _ in range(arguments.rounds)
                    ]
                    figures = (harness.spread(each, 1) for each in zip(*rounds, strict=True))
                    print(
                        "|",
                        " | ".join([model, name, str(code or "this"), *figures]),
                        "|",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
