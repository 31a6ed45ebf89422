"""PyTorch checkpoints in the legacy and zip formats, mutated by opcode and by byte."""

import argparse
import pickle
import pickletools
from collections import Counter, OrderedDict
from functools import cache
from io import BytesIO
from itertools import pairwise

import numpy as np
import torch

from fuzz.driver import FuzzInput
from fuzz.mutation import BOUNDARY_INTEGERS, apply_mutations, mutate_bytes, write_archive
from segwright.common.checkpoint import read_checkpoint_file
from segwright.common.legacy_checkpoint import FORMAT_VERSION, MAGIC_NUMBER

_STORAGE = bytes(range(48))
_GLOBALS = [
    *(f"torch._utils _rebuild_{name}" for name in ("tensor", "tensor_v2", "tensor_v3", "parameter", "sparse_tensor")),
    *(f"torch {name}" for name in ("FloatTensor", "Tensor", "Size", "device", "BoolStorage", "ComplexFloatStorage")),
    *(f"torch {name}" for name in ("qint8", "bits8", "uint16", "float8_e5m2", "complex32", "int4", "float64")),
    *(f"builtins {name}" for name in ("set", "frozenset", "complex", "bytes", "bytearray", "getattr", "dict")),
    *(f"collections {name}" for name in ("OrderedDict", "Counter", "defaultdict")),
    *("torch._tensor _rebuild_from_type_v2", "argparse Namespace", "_codecs encode", "unknown name"),
]
_LITERALS = [*BOUNDARY_INTEGERS, None, True, 0.5, "", "0", "cuda", "_metadata", "neg", "conj", (), [], {}, (2**40, 0)]
_ARGUMENTLESS_OPCODES = [opcode.code.encode("latin-1") for opcode in pickletools.opcodes if not opcode.arg]


class _Pickler(pickle.Pickler):
    """Writes the persistent IDs of `torch.save`, but with the repeatable key "0" in place of a memory address."""

    is_legacy = False

    def persistent_id(self, value):
        if not isinstance(value, torch.storage.TypedStorage):
            return None
        storage_class = getattr(torch, value.pickle_storage_type())
        fields = "storage", storage_class, "0", "cpu", len(_STORAGE) // value.dtype.itemsize
        return (*fields, None) if self.is_legacy else fields


def generate_checkpoint(generator):
    """Return a `FuzzInput`. Three quarters are in the legacy format."""
    is_legacy = generator.random() < 0.75
    opcodes = list(_encode_contents(generator.randrange(8), generator.randrange(2, 6), is_legacy))
    contents = b"".join(apply_mutations(generator, opcodes, _mutate_opcodes))
    if is_legacy:
        header = b"".join(pickle.dumps(value, 2) for value in (MAGIC_NUMBER, FORMAT_VERSION, {}))
        contents = header + contents + pickle.dumps(["0"], 2) + (len(_STORAGE) // 4).to_bytes(8, "little") + _STORAGE
    else:
        members = {"a/data.pkl": contents, "a/data/0": _STORAGE, "a/byteorder": generator.choice([b"little", b"big"])}
        contents = write_archive(generator, members)
    if generator.random() < 0.3:
        contents = apply_mutations(generator, contents, mutate_bytes)
    return FuzzInput("weights.pth", contents, _read_and_copy_tensors)


def _read_and_copy_tensors(path):
    """A copy reads each element, so it crashes on a tensor that exceeds its storage."""
    for value in read_checkpoint_file(path).values():
        if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
            value.clone()


@cache
def _encode_contents(variant, protocol, is_legacy):
    """Return the opcodes of a valid pickle, each with its argument."""
    tensor = torch.zeros(12)
    annotated_tensor = tensor[2:]
    annotated_tensor.note = "a"
    extras = [
        torch.nn.Linear(1, 1).state_dict(),
        torch.nn.Parameter(tensor[:6]),
        annotated_tensor,
        torch.zeros(1, dtype=torch.float32).expand(5, 2),
        argparse.Namespace(rate=0.1, sizes=[1, 2], device=torch.device("cuda", 1), dtype=torch.half),
        [{1, 2}, frozenset([(3, "a")]), Counter(a=1), 1j, b"\xff", bytearray(b"a"), torch.Size([2])],
        {"score": np.float64(0.5), (1, 2): OrderedDict(a=None)},
        tensor.view(2, 6).conj(),
    ]
    buffer = BytesIO()
    pickler = _Pickler(buffer, protocol)
    pickler.is_legacy = is_legacy
    pickler.dump({"weight": tensor.view(3, 4).T, "extra": extras[variant]})
    contents = buffer.getvalue()
    positions = [position for _, _, position in pickletools.genops(contents)]
    return tuple(contents[start:end] for start, end in pairwise([*positions, len(contents)]))


def _mutate_opcodes(generator, opcodes):
    """Most mutations replace a value by another, which keeps the stack balanced."""
    if not opcodes:
        return opcodes
    literal = pickle.dumps(generator.choice(_LITERALS), 2)[2:-1]
    name = pickle.GLOBAL + generator.choice(_GLOBALS).replace(" ", "\n").encode() + b"\n"
    reference = pickle.BINGET + bytes([generator.randrange(30)])
    value = generator.choice([literal, literal, name, reference])
    index = generator.randrange(len(opcodes))
    match generator.randrange(8):
        case 0:
            return opcodes[:index] + opcodes[index + 1 :]
        case 1:
            inserted = [generator.choice([value, *_ARGUMENTLESS_OPCODES, *opcodes])]
        case 2:
            inserted = opcodes[index : index + generator.randrange(1, 9)] * generator.choice([1, 1, 2, 120])
        case 3:
            inserted = [value, generator.choice([pickle.BUILD, pickle.APPEND, pickle.TUPLE2, pickle.REDUCE])]
        case _:
            value_codes = pickle.BININT1, pickle.GLOBAL, pickle.NONE, pickle.NEWFALSE, pickle.EMPTY_TUPLE, pickle.BINGET
            indices = [index for index, opcode in enumerate(opcodes) if opcode[:1] in value_codes]
            index = generator.choice(indices or [index])
            call = name + pickle.MARK + value * generator.randrange(3) + pickle.TUPLE + pickle.REDUCE
            return [*opcodes[:index], generator.choice([value, value, call]), *opcodes[index + 1 :]]
    return opcodes[:index] + inserted + opcodes[index:]
