"""PyTorch's legacy and zip checkpoint formats: what loads, and what is rejected before it allocates or runs."""

import argparse
import hashlib
import os
import pickle
import struct
import tarfile
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from segwright import models
from segwright.common import pickle_limits, unpickler
from segwright.common.checkpoint import read_checkpoint_file
from segwright.common.errors import UserError
from segwright.common.legacy_checkpoint import MAGIC_NUMBER
from segwright.evaluate.esr.lpips_weights import PUBLISHED_FILES
from segwright.metrics.lpips import LPIPS
from support.recorded import get_external_test_file

parametrize_formats = pytest.mark.parametrize("file_format", ["legacy", "zip"])
DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool),
]
STORAGE_VALUES = np.arange(6, dtype="<f4")
LEGACY_HEADER = b"".join(pickle.dumps(value, 2) for value in (MAGIC_NUMBER, 1001, {"little_endian": True}))


def save_checkpoint(path, contents, file_format, **options):
    torch.save(contents, path, _use_new_zipfile_serialization=file_format == "zip", **options)
    return path


def encode_value(value):
    """Return opcodes that push `value`."""
    return pickle.dumps(value, 2)[2:-1]


def encode_string(text):
    """Return the opcode for a Python 2 string."""
    return pickle.SHORT_BINSTRING + bytes([len(text.encode())]) + text.encode()


def encode_global(name):
    return pickle.GLOBAL + "{}\n{}\n".format(*name.rsplit(".", 1)).encode()


def encode_tuple(*items):
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def encode_call(name, *arguments):
    return encode_global(name) + encode_tuple(*arguments) + pickle.REDUCE


def encode_storage(file_format, element_count=6, view=None):
    fields = [encode_string("storage"), encode_global("torch.FloatStorage"), encode_string("0")]
    fields += [encode_string("cuda:3"), encode_value(element_count)]
    if file_format == "legacy":
        fields.append(encode_value(view))
    return encode_tuple(*fields) + pickle.BINPERSID


def encode_tensor(file_format, offset=0, shape=(6,), strides=(1,), **storage_options):
    storage = encode_storage(file_format, **storage_options)
    return encode_call("torch._utils._rebuild_tensor", storage, *map(encode_value, (offset, shape, strides)))


def write_opcodes(directory, file_format, opcodes, key="weight", storage_keys=None):
    """Write the checkpoint `{key: value}`, where `opcodes` push the value, with STORAGE_VALUES as storage "0"."""
    path = directory / "model.pth"
    contents = b"\x80\x02" + pickle.EMPTY_DICT + encode_string(key) + opcodes + pickle.SETITEM + pickle.STOP
    if storage_keys is None:
        storage_keys = ["0"] if b"FloatStorage" in opcodes else []
    if file_format == "legacy":
        data = struct.pack("<q", len(STORAGE_VALUES)) + STORAGE_VALUES.tobytes()
        path.write_bytes(LEGACY_HEADER + contents + pickle.dumps(storage_keys, 2) + data)
    else:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model/data.pkl", contents)
            archive.writestr("model/data/0", STORAGE_VALUES.tobytes())
    return path


def assert_rejected(path, message):
    with pytest.raises(UserError, match=rf"{path.name}: cannot be read as a PyTorch checkpoint: .*{message}"):
        read_checkpoint_file(path)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)
    elif isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_identical(actual_item, expected_item)
    else:
        assert actual == expected


@st.composite
def generate_tensor(draw):
    """A tensor of any dtype that may be empty, sliced, permuted or expanded."""
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = (3 * torch.rand(shape, generator=generator)).to(draw(st.sampled_from(DTYPES)))
    tensor = tensor[tuple(slice(draw(st.integers(0, 1)), None, draw(st.integers(1, 2))) for _ in shape)]
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


TEXT = st.text("a.0 \n\0é語😀")
SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**63) | st.floats(allow_nan=False) | TEXT | st.binary()
VALUES = st.recursive(
    generate_tensor() | SCALARS | st.sets(SCALARS, max_size=3),
    lambda values: (
        st.lists(values)
        | st.lists(values).map(tuple)
        | st.dictionaries(SCALARS | st.tuples(SCALARS, SCALARS), values)
        | st.dictionaries(TEXT, values).map(OrderedDict)
    ),
    max_leaves=6,
)


@parametrize_formats
@given(tensor=generate_tensor(), value=VALUES, protocol=st.integers(2, 5))
def test_round_trip_preserves_values_dtypes_and_strides(tmp_path_factory, file_format, tensor, value, protocol):
    expected = {"tensor": tensor, "value": value}
    path = tmp_path_factory.getbasetemp() / "round_trip.pth"
    assert_identical(
        read_checkpoint_file(save_checkpoint(path, expected, file_format, pickle_protocol=protocol)), expected
    )


@parametrize_formats
def test_training_checkpoint_loads(tmp_path, file_format):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    annotated = torch.ones(2)
    annotated.note = "attributes are dropped"
    plain_values = {
        "arguments": argparse.Namespace(rate=0.1),
        "others": [Counter([3, 3]), torch.Size([2]), torch.device("cuda", 1), torch.half, bytearray(b"\xff"), 1j],
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "negative": torch.tensor([1 + 2j]).conj().imag,
        "annotated": annotated,
    }
    contents = {"state": model.state_dict(), "parameter": model[0].weight, "score": np.float64(0.5)} | plain_values
    loaded = read_checkpoint_file(save_checkpoint(tmp_path / "model.pth", contents, file_format))
    assert_identical({name: loaded[name] for name in plain_values}, plain_values)
    assert_identical(loaded["state"], model.state_dict())
    assert loaded["state"]._metadata == model.state_dict()._metadata
    assert_identical(loaded["parameter"], model[0].weight.detach())
    loaded["state"]["0.weight"].fill_(7)
    assert loaded["parameter"].eq(7).all()  # the storage is still shared


def test_zip_without_checksums_and_with_a_newer_dtype_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.serialization, "get_crc32_options", lambda: False)
    expected = {"weight": torch.arange(2**20).to(torch.uint16)}
    assert_identical(read_checkpoint_file(save_checkpoint(tmp_path / "model.pth", expected, "zip")), expected)


def test_big_endian_zip_loads(tmp_path):
    path = write_opcodes(tmp_path, "zip", encode_tensor("zip"))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("model/byteorder", "big")
    assert read_checkpoint_file(path)["weight"].numpy().astype(">f4").tobytes() == STORAGE_VALUES.tobytes()


def test_python_2_checkpoint_with_a_cuda_storage_view_loads(tmp_path):
    tensor = encode_tensor("legacy", offset=1, shape=(2,), strides=(2,), view=("1", 2, 4))
    pairs = encode_tuple(encode_tuple(encode_string("bias"), tensor))
    path = write_opcodes(tmp_path, "legacy", encode_call("collections.OrderedDict", pairs), key="modèle")
    assert_identical(read_checkpoint_file(path), {"modèle": OrderedDict(bias=torch.arange(6.0)[3::2])})


def test_tensor_and_parameter_with_pickled_state_load(tmp_path):
    state = encode_tuple(encode_storage("legacy"), *map(encode_value, (4, (2,), (1,))))
    tensor = encode_call("torch.cuda.FloatTensor") + state + pickle.BUILD
    state = encode_tuple(tensor, *map(encode_value, (None, None, True, False)))
    path = write_opcodes(tmp_path, "legacy", encode_call("torch.nn.parameter.Parameter") + state + pickle.BUILD)
    assert_identical(read_checkpoint_file(path), {"weight": torch.tensor([4.0, 5.0])})


@parametrize_formats
def test_every_truncation_is_rejected(tmp_path, file_format):
    path = save_checkpoint(tmp_path / "model.pth", torch.nn.Linear(3, 2).state_dict(), file_format)
    for length in reversed(range(path.stat().st_size)):
        os.truncate(path, length)
        assert_rejected(path, "truncated")


@parametrize_formats
def test_changed_bytes_load_or_are_rejected(tmp_path, file_format):
    path = save_checkpoint(tmp_path / "model.pth", torch.nn.Linear(3, 2).state_dict(), file_format)
    original = np.fromfile(path, np.uint8)
    generator = np.random.default_rng(0)
    error_count = 0
    for _ in range(300):
        changed = original.copy()
        changed[generator.integers(len(original), size=3)] = generator.integers(256, size=3)
        changed.tofile(path)
        try:
            read_checkpoint_file(path)
        except UserError:
            error_count += 1
    assert error_count > 150


@parametrize_formats
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"element_count": 2**50}, "damaged"),
        ({"element_count": -1}, "damaged"),
        ({"element_count": 7}, "damaged"),
        ({"shape": (7,)}, r"shape \(7,\).* exceeds its storage of 6 elements"),
        ({"shape": (2**40, 2**40), "strides": (2**40, 1)}, "exceeds its storage"),
        ({"offset": 1}, "offset 1 exceeds its storage"),
        ({"offset": -1}, "damaged"),
        ({"strides": (2,)}, "exceeds its storage"),
        ({"offset": 5, "strides": (-1,)}, "damaged"),
        ({"shape": (2**20, 2**20), "strides": (0, 0)}, "expanded values are copied"),
        ({"shape": (0, 2**40), "strides": (1, 1)}, "expanded values are copied"),
        ({"shape": (1,) * 65, "strides": (1,) * 65}, "65 dimensions"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_tensor_size_is_rejected(tmp_path, file_format, options, message):
    assert_rejected(write_opcodes(tmp_path, file_format, encode_tensor(file_format, **options)), message)


def test_storage_size_is_checked_before_allocation(tmp_path):
    path = write_opcodes(tmp_path, "legacy", encode_tensor("legacy", element_count=2**28))
    assert_rejected(path, "storages declare at least 1,073,741,824")


def test_view_beyond_its_storage_and_storage_without_data_are_rejected(tmp_path):
    assert_rejected(write_opcodes(tmp_path, "legacy", encode_tensor("legacy", view=("1", 1, 6))), "damaged")
    assert_rejected(write_opcodes(tmp_path, "legacy", encode_tensor("legacy"), storage_keys=[]), "damaged")


def test_zip_that_decompresses_beyond_the_limit_is_rejected(tmp_path):
    path = write_opcodes(tmp_path, "zip", encode_tensor("zip"))
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model/data/1", bytes(pickle_limits.MIN_SIZE_LIMIT))
    assert_rejected(path, "bytes once decompressed")


DOUBLE_TUPLE = pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.TUPLE2
SET_AS_KEY = pickle.NONE + pickle.SETITEM
SET_STATE = encode_value({"name": "os.system"}) + pickle.BUILD
INVALID_PICKLES = {
    "string length": (pickle.BINUNICODE8 + struct.pack("<Q", 2**60), "damaged"),
    "bytes length": (pickle.BINBYTES8 + struct.pack("<Q", 2**60), "damaged"),
    "integer length": (pickle.LONG4 + struct.pack("<i", 2**31 - 1), "damaged"),
    "memo index": (pickle.NONE + pickle.LONG_BINPUT + struct.pack("<I", 2**32 - 1), "damaged"),
    "bytearray length": (encode_call("builtins.bytearray", encode_value(2**30)), "damaged"),
    "tensor constructor": (encode_call("torch.FloatTensor", encode_value(2**28)), "damaged"),
    "storage constructor": (encode_call("torch.storage.UntypedStorage", encode_value(2**30)), "damaged"),
    "nested marks": (pickle.MARK * 10_000, "levels of nesting"),
    "nested tuples": (pickle.NONE + pickle.TUPLE1 * 10_000, "levels of nesting"),
    "nested key": (pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 10_000 + SET_AS_KEY, "dictionary key"),
    "exponential key": (pickle.EMPTY_DICT + pickle.NONE + DOUBLE_TUPLE * 60 + SET_AS_KEY, "dictionary key"),
    "long integer key": (encode_value({2**80: 0}), "bits in one dictionary key"),
    "exponential value": (pickle.NONE + DOUBLE_TUPLE * 60, "expanded values are copied"),
    "cycle": (pickle.EMPTY_LIST + pickle.BINPUT + b"\0" + pickle.BINGET + b"\0" + pickle.APPEND, "levels of nesting"),
    "repeated copies": (
        encode_tuple(encode_value("a" * 10_000), encode_call("_codecs.encode", pickle.BINGET + b"\0") * 100),
        "items in constructor arguments",
    ),
    "state of a class": (encode_global("argparse.Namespace") + SET_STATE, "state of a class"),
    "state of a function": (encode_global("torch._utils._rebuild_tensor") + SET_STATE, "state of a class"),
    "call of a getattr result": (
        encode_call("builtins.getattr", encode_global("torch.Tensor"), encode_value("mro"))
        + pickle.EMPTY_TUPLE
        + pickle.REDUCE,
        "damaged",
    ),
    "INST": (pickle.MARK + pickle.INST + b"os\ngetcwd\n", r"would run code \(os\.getcwd\)"),
}


@parametrize_formats
@pytest.mark.parametrize("name", INVALID_PICKLES)
def test_invalid_pickle_is_rejected(tmp_path, file_format, name):
    opcodes, message = INVALID_PICKLES[name]
    assert_rejected(write_opcodes(tmp_path, file_format, opcodes), message)


def test_opcode_count_is_limited(tmp_path, monkeypatch):
    monkeypatch.setattr(unpickler, "MAX_OPCODE_COUNT", 100)
    assert_rejected(save_checkpoint(tmp_path / "model.pth", {"losses": [0.5] * 100}, "legacy"), "100 opcodes")


@parametrize_formats
@pytest.mark.parametrize("protocol", [2, 4])
def test_code_is_named_and_not_run(tmp_path, file_format, protocol):
    class DirectoryCreator:
        def __reduce__(self):
            return os.makedirs, (str(tmp_path / "created"),)

    path = save_checkpoint(tmp_path / "model.pth", {"a": DirectoryCreator()}, file_format, pickle_protocol=protocol)
    assert_rejected(path, r"would run code \(os\.makedirs\)")
    assert not (tmp_path / "created").exists()


@parametrize_formats
def test_pickled_module_is_named(tmp_path, file_format):
    path = tmp_path / "model.pth"
    assert_rejected(save_checkpoint(path, torch.nn.ReLU(), file_format), r"would run code \(torch\.nn\..*ReLU\)")


@pytest.mark.parametrize("file_format", ["legacy", "zip"])
def test_sparse_optimizer_state_does_not_reject_dense_weights(tmp_path, file_format):
    contents = {"weight": torch.eye(2), "momentum": torch.eye(2).to_sparse(), "meta": torch.empty(2, device="meta")}
    loaded = read_checkpoint_file(save_checkpoint(tmp_path / "model.pth", contents, file_format))
    assert torch.equal(loaded["weight"], contents["weight"])
    assert [name for name, value in loaded.items() if isinstance(value, torch.Tensor)] == ["weight"]


def test_tar_format_is_named(tmp_path):
    with tarfile.open(tmp_path / "model.pth", "w", format=tarfile.PAX_FORMAT) as archive:
        for name in ("sys_info", "pickle", "tensors", "storages"):
            archive.addfile(tarfile.TarInfo(name))
    assert_rejected(tmp_path / "model.pth", "tar format of PyTorch's first releases")


def test_real_smnet_checkpoint_loads():
    path = get_external_test_file("reference/smnet/ckpt_model.pkl")
    assert path.read_bytes().startswith(pickle.dumps(MAGIC_NUMBER, 2))
    assert all(tensor.isfinite().all() for tensor in models.load(path).state_dict().values())


def test_real_lpips_weights_load():
    path = get_external_test_file("samples/lpips/alex.pth")
    if not path.exists():
        pytest.skip(f"{path} is missing")
    assert hashlib.sha256(path.read_bytes()).hexdigest()[:8] in PUBLISHED_FILES.values()
    with torch.device("meta"):
        expected = {name: tensor.shape for name, tensor in LPIPS().state_dict().items() if name.startswith("lin")}
    tensors = read_checkpoint_file(path)
    assert {name: tensor.shape for name, tensor in tensors.items()} == expected
    assert all(tensor.min() >= 0 and tensor.max() > 0 for tensor in tensors.values())  # LPIPS clamps them in training
