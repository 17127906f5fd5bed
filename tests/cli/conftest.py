"""A server of small models, and `onnxserve predict` run against it in this process."""

import copy
import sys

import pandas as pd
import pytest
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.preprocessing import OneHotEncoder

from onnxserve.cli.main import main
from support import exports, text_models, zoo
from support.colour_models import put_task_models
from support.folders import NO_POLL, WITH_ADMIN, write
from support.server import Server

MARGINS = """g (float[n, 1] Margin, float[n, 1] Margin__) => (float[n, 1] y) {
    y = Sub(Margin, Margin__)
}"""
RUNNING_SUM = """g (float[n, 1] x) => (float[n, 1] y) <int64 axis = {0}> {
    y = CumSum(x, axis)
}"""


@pytest.fixture(scope="session")
def table_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("predict")
    zoo.save(exports.mixed_columns(), folder / "churn.onnx")
    write(folder / "churn.yaml", "aliases: {town: city}\npublish: [categories]")
    zoo.save(zoo.matmul(3, fill=1), folder / "sums.onnx")
    zoo.save(zoo.echo(8, ["n"], "text"), folder / "echo.onnx")
    zoo.save(zoo.echo(7, ["n", 1]), folder / "whole.onnx")
    zoo.save(zoo.echo(1, ["n", 1]), folder / "single.onnx")
    zoo.save(zoo.echo(1, ["n", "k"]), folder / "any.onnx")
    zoo.write(folder, "arithmetic")
    zoo.save(zoo.from_text(MARGINS), folder / "margins.onnx")
    lenient = copy.deepcopy(zoo.MODELS["category"])
    next(each for each in lenient.graph.node[0].attribute if each.name == "zeros").i = 1
    frame = pd.DataFrame(
        {"city": pd.Series(["Lima", "Oslo ", "nan", " Pune"], dtype=object), "grade": [1, 2, 2, 2]}
    )
    encoders = [(OneHotEncoder(handle_unknown="ignore"), [name]) for name in frame]
    coded = to_onnx(make_column_transformer(*encoders, sparse_threshold=0).fit(frame), frame[:1])
    zoo.save(coded, folder / "coded.onnx")
    zoo.save(coded, folder / "published.onnx")
    write(folder / "published.yaml", "publish: [categories]")
    write(folder / "lenient.yaml", "publish: [categories]")
    zoo.save(zoo.from_text(RUNNING_SUM), folder / "running.onnx")
    zoo.save(zoo.echo(1, ["n", 3]), folder / "signs.onnx")
    write(folder / "signs.yaml", "features: [spend ($), A+, x_1_1]\ndefaults: {A+: 9}")
    zoo.save(zoo.echo(1, ["n", "t", 1]), folder / "series.onnx")
    zoo.save(exports.mixed_columns(), folder / "dollars.onnx")
    write(folder / "dollars.yaml", "aliases: {monthly spend ($): monthly_spend____}")
    zoo.save(lenient, folder / "lenient.onnx")
    text_models.put_text_model(folder / "words")
    text_models.put_text_model(folder / "scorer", text_models.SCORER)
    text_models.put_text_model(folder / "untokenized")
    (folder / "untokenized/tokenizer.json").unlink()
    put_task_models(folder)
    flags = ("--demo", "--api-key=k", "--max-request-bytes=20KB", NO_POLL, WITH_ADMIN)
    with Server(folder, *flags) as server:
        server.folder, server.http.headers["authorization"] = folder, "Bearer k"
        yield server


@pytest.fixture
def predict(table_server, tmp_path, monkeypatch, capfd):
    """Gives what it printed, and its notes or its error."""

    def call(model, content, *flags, name="in.csv"):
        if content is not None:
            write(tmp_path / name, content)
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("ONNXSERVE_API_KEY", "k")
        monkeypatch.setattr(
            sys, "argv", ["", "predict", table_server.http_address, model, name, *flags]
        )
        try:
            main()
        except SystemExit as failure:
            call.notes_before_failure = capfd.readouterr().err
            return None, failure.code
        return tuple(capfd.readouterr())

    return call
