"""A restricted unpickler for PyTorch checkpoints, which builds only tensors and plain containers.

It interprets the opcodes itself. A global in the pickle is a key of `CONSTRUCTORS` and is never imported.
"""

import argparse
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, cast

from torch import Tensor

from segwright.common.pickle_globals import (
    CONSTRUCTORS,
    Global,
    Placeholder,
    Storage,
    create_set,
    rebuild_tensor,
    resolve_global,
)
from segwright.common.pickle_limits import (
    DAMAGED_MESSAGE,
    MAX_DEPTH,
    CheckpointError,
    check_format,
    check_key,
    check_limit,
)

MAX_OPCODE_COUNT = 5_000_000  # a tensor takes about 35
MAX_LINE_LENGTH = 4096


class _BoundedReader:
    """Checks each length against the rest of the stream, since `read(size)` allocates `size` bytes first."""

    def __init__(self, stream: IO[bytes], byte_count: int) -> None:
        self._stream = stream
        self._byte_count = byte_count
        self.position = 0

    def read(self, size: int) -> bytes:
        check_format(size <= self._byte_count - self.position)
        self.position += size
        return self._stream.read(size)

    def readline(self) -> bytes:
        line = self._stream.readline(MAX_LINE_LENGTH)
        self.position += len(line)
        return line


_LITERAL_OPCODES = frozenset(
    {
        *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT", "NONE"),
        *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
        "BYTEARRAY8",
    }
)


class _Interpreter:
    """The pickle stack machine, without imports and without calls to methods that the pickle chooses."""

    def __init__(self, reader: _BoundedReader, load_storage: Callable[[Any], Storage] | None) -> None:
        self._reader = reader
        self._load_storage = load_storage
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._copied_item_count = 0

    def load(self) -> Any:
        for index, (opcode, argument, _) in enumerate(pickletools.genops(cast(IO[bytes], self._reader))):
            if index == MAX_OPCODE_COUNT:
                raise CheckpointError(f"its pickle exceeds the limit of {MAX_OPCODE_COUNT:,} opcodes")
            self._execute(opcode.name, argument)
        check_format(len(self._stack) == 1 and not self._outer_stacks)
        return self._stack[0]

    def _execute(self, opcode: str, argument: Any) -> None:
        stack = self._stack
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                check_format(0 <= argument <= self._reader.position)
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case _ if opcode in _LITERAL_OPCODES:
                stack.append(argument)
            case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
                # A Python 2 string is UTF-8 text or binary data. pickletools has decoded it as Latin-1.
                with suppress(UnicodeDecodeError):
                    argument = argument.encode("latin-1").decode()
                stack.append(argument)
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "MARK":
                self._outer_stacks.append(stack)
                self._stack = []
                check_limit(len(self._outer_stacks), MAX_DEPTH, "levels of nesting")
            case "EMPTY_TUPLE":
                stack.append(())
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_SET":
                stack.append(set())
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_items(int(opcode[-1]))))
            case "TUPLE" | "LIST" | "DICT" | "FROZENSET" | "APPENDS" | "SETITEMS" | "ADDITEMS":
                self._stack = self._outer_stacks.pop()
                self._store_items(opcode, stack)
            case "APPEND":
                self._store_items("APPENDS", self._pop_items(1))
            case "SETITEM":
                self._store_items("SETITEMS", self._pop_items(2))
            case "GLOBAL":
                stack.append(resolve_global(*argument.split(" ")))
            case "STACK_GLOBAL":
                stack.append(resolve_global(*self._pop_items(2)))
            case "INST":
                resolve_global(*argument.split(" "))  # for the message: no allowed class is written with INST
                raise CheckpointError(DAMAGED_MESSAGE)
            case "REDUCE" | "NEWOBJ":
                stack.append(self._construct(*self._pop_items(2)))
            case "BUILD":
                state = stack.pop()
                self._set_state(stack[-1], state)
            case "BINPERSID" if self._load_storage:
                stack.append(self._load_storage(stack.pop()))
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise CheckpointError(DAMAGED_MESSAGE)

    def _pop_items(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _store_items(self, opcode: str, items: list[Any]) -> None:
        stack = self._stack
        match opcode:
            case "TUPLE":
                stack.append(tuple(items))
            case "LIST":
                stack.append(items)
            case "DICT":
                stack.append({})
                self._store_items("SETITEMS", items)
            case "FROZENSET":
                stack.append(frozenset(create_set(items)))
            case "APPENDS" if isinstance(stack[-1], list):
                stack[-1].extend(items)
            case "ADDITEMS" if isinstance(stack[-1], set):
                stack[-1].update(create_set(items))
            case "SETITEMS" if isinstance(stack[-1], dict):
                for key, value in zip(items[::2], items[1::2], strict=True):
                    stack[-1][check_key(key)] = value
            case _:
                raise CheckpointError(DAMAGED_MESSAGE)

    def _count_copies(self, item_count: int) -> None:
        """Bound the total work: a pickle can pass one long memoized argument to many calls."""
        self._copied_item_count += item_count
        check_limit(self._copied_item_count, 4 * self._reader.position + 2**16, "items in constructor arguments")

    def _construct(self, function: Any, arguments: Any) -> Any:
        check_format(isinstance(function, Global) and isinstance(arguments, tuple) and len(arguments) <= 8)
        self._count_copies(sum(len(item) for item in arguments if isinstance(item, str | bytes | tuple | list | dict)))
        return CONSTRUCTORS[function.name](*arguments)

    def _set_state(self, instance: Any, state: Any) -> None:
        match instance, state:
            case Placeholder(), _:
                pass
            case OrderedDict(), dict():
                if "_metadata" in state:  # any other attribute could shadow a method
                    vars(instance)["_metadata"] = state["_metadata"]
            case argparse.Namespace(), dict():
                self._count_copies(len(state))
                vars(instance).update(state)
            case Tensor(), (Storage(), _, _, _):  # a tensor before PyTorch 0.4
                instance.data = rebuild_tensor(*state)
            case Tensor(), (Tensor() as data, _, _, _, _):  # a Parameter before PyTorch 0.4
                instance.data = data
            case _:
                raise CheckpointError("its pickle sets the state of a class, a function or a built-in value")


def load_pickle(stream: IO[bytes], byte_count: int, load_storage: Callable[[Any], Storage] | None = None) -> Any:
    """Read one pickle, and leave `stream` at its end.

    Args:
        stream: A binary stream at the start of the pickle.
        byte_count: The number of bytes left in `stream`.
        load_storage: Returns the storage for a persistent ID. Without it, tensors are rejected.

    Returns:
        The unpickled object. Tensors are on the CPU, and a Parameter becomes a tensor without gradient.

    Raises:
        CheckpointError: If the pickle is malformed, exceeds a limit or names a global that is not allowed.
    """
    try:
        return _Interpreter(_BoundedReader(stream, byte_count), load_storage).load()
    except CheckpointError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RuntimeError):
        raise CheckpointError(DAMAGED_MESSAGE) from None
