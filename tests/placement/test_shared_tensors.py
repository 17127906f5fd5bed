"""Both ends of a link's memory, in one process."""

import os

import numpy as np
import pytest

from onnxserve.control.scratch import memory_file
from onnxserve.control.shared_tensors import SharedTensors
from onnxserve.core.element_types import ELEMENT_TYPES, STRING
from onnxserve.core.errors import TooLarge, Unavailable

ROOM_BYTES = 2**20


@pytest.fixture
def ends():
    with memory_file() as file:
        file.truncate(2 * ROOM_BYTES)
        yield SharedTensors(file.fileno(), True), SharedTensors(file.fileno(), False), file.fileno()


def filled(size_bytes, fill):
    return {"x": np.full(size_bytes, fill, np.uint8)}


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (200, 200)])
def test_every_type_arrives_whole_and_aligned(ends, shape):
    random = np.random.default_rng(0)
    for element in ELEMENT_TYPES:
        numbers = random.integers(0, 2, shape[::-1])
        if element is STRING:
            sent = numbers.astype(str).astype(object).T
        else:
            sent = numbers.astype(element.storage).view(element.dtype).T
        arrived = ends[1].unpack(ends[0].pack({"x": sent, "many": [sent], "none": None}))
        assert arrived["none"] is None
        for array in (arrived["x"], *arrived["many"]):
            assert (array.dtype, array.shape) == (sent.dtype, shape)
            assert np.array_equal(array, sent)
            assert element is STRING or not array.size or array.ctypes.data % 16 == 0
        del arrived, array


def test_a_block_is_never_reused_while_any_view_of_it_lives(ends):
    writer, reader, _ = ends
    random, held = np.random.default_rng(0), []
    for step in range(2000):
        if held and random.random() < 0.5:
            view, fill = held.pop(random.integers(len(held)))
            assert (view == fill).all()
            del view
        else:
            try:
                packed = writer.pack(filled(random.integers(40_000, 200_000), step % 256))
            except Unavailable:
                assert len(held) >= 2
            else:
                held.append((reader.unpack(packed)["x"][1:][::2], step % 256))
    held.clear()
    assert reader.unpack(writer.pack(filled(ROOM_BYTES - 64, 1)))["x"].all()
    with pytest.raises(TooLarge):
        writer.pack(filled(ROOM_BYTES, 1))


def test_only_pages_that_are_out_of_use_are_given_back(ends):
    writer, reader, fd = ends
    kept = reader.unpack(writer.pack(filled(100_000, 7)))["x"]
    reader.unpack(writer.pack(filled(800_000, 1)))
    writer.give_back()
    assert os.fstat(fd).st_blocks * 512 >= 900_000
    writer.give_back()
    assert os.fstat(fd).st_blocks * 512 < 110_000
    assert (kept == 7).all()
