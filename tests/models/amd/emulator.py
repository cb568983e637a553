"""Runs a WMMA product on tinygrad's emulator of RDNA 3, as the packets and code objects that device `amd` sends.

usage: PYTHONPATH=TINYGRAD_CHECKOUT python emulator.py
"""

import ctypes
import json
import operator
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from test.mockgpu.amd.amdgpu import AMDGPU

RING_BYTES = 4096
OPS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt")},
    **{"and": operator.and_, "or": operator.or_, "shl": operator.lshift, "shr": operator.rshift, "max": max},
}


def number(address, size=8):
    return int.from_bytes(ctypes.string_at(address, size), "little")


def put(address, size, value):
    ctypes.memmove(address, value.to_bytes(8, "little"), size)


class Card:
    """The emulator, whose addresses are this process's."""

    def __init__(self):
        self.gpu, self.blocks = AMDGPU(1), []

    def upload(self, data):
        block = ctypes.create_string_buffer(len(data) + 4096)
        address = -(-ctypes.addressof(block) // 4096) * 4096
        ctypes.memmove(address, data, len(data))
        self.blocks.append(block)
        self.gpu.map_range(address, len(data))
        return address

    def load(self, elf):
        """Gives the address of the descriptor of a code object's only kernel."""
        (segments, sections), (segment_count, _, section_count) = (
            struct.unpack_from("<2Q", elf, 32),
            struct.unpack_from("<3H", elf, 56),
        )
        image = bytearray()
        for at in range(segment_count):
            kind, _, offset, address, _, size = struct.unpack_from("<2I4Q", elf, segments + 56 * at)
            if kind == 1:
                image = image.ljust(address, b"\0") + elf[offset : offset + size]
        headers = [struct.unpack_from("<2I4Q", elf, sections + 64 * at) for at in range(section_count)]
        offset, size = next(header[4:] for header in headers if header[1] == 11)
        symbols = struct.iter_unpack("<IBBHQQ", elf[offset : offset + size])
        return self.upload(bytes(image)) + next(
            value for _, kind, _, _, value, size in symbols if (kind & 15, size) == (1, 64)
        )


def no_scratch(_, descriptor):
    assert number(descriptor + 4, 4) == 0, "the kernel has spilled its registers"
    return 0


def link_and_replay(card, folder, arrays):
    """Does what an instance does with the files of `uopc encode`, for one queue. Gives the bytes of `out`."""
    files = json.loads((folder / "replay.json").read_text())
    commands = files["commands"]
    kernels = [card.load((folder / name).read_bytes()) for name in files["binaries"]]
    contents = [bytes(arrays.get(own["name"], own["bytes"])) for own in commands["buffers"]]
    buffers = [card.upload(data) for data in contents]
    stream, uploads = card.upload(bytes(commands["stream"])), card.upload(bytes(commands["queues"][0]["upload_bytes"]))
    symbols = {
        name: card.upload(bytes(RING_BYTES))
        for name in ("ring", "read_pointer", "write_pointer", "finished", "doorbell", "slots")
    }
    card.gpu.add_pm4_queue(symbols["ring"], RING_BYTES, symbols["read_pointer"], symbols["write_pointer"])
    symbols |= {
        "ring_bytes": RING_BYTES,
        "slot_mask": RING_BYTES // 8 - 1,
        "complaint": 0,
        "checked_entry": lambda _, descriptor, *__: descriptor + number(descriptor + 16),
        "descriptor_word": lambda descriptor, offset: number(descriptor + offset, 4),
        "scratch_address": no_scratch,
        "scratch_layout": no_scratch,
    }
    slots = commands["slots"]
    for slot, fixed in commands["fixed"]:
        match fixed:
            case {"Symbol": [_, name]}:
                slots[slot] = symbols[name]
            case {"Kernel": position}:
                slots[slot] = kernels[position]
            case {"Arena": position}:
                slots[slot] = buffers[position]
            case {"Stream": offset}:
                slots[slot] = stream + offset
            case {"UploadHost": _} | {"UploadDevice": _}:
                slots[slot] = uploads
    for given in commands["inputs"]:
        if "Handle" in given["input"]:
            slots[given["slot"]] = buffers[given["input"]["Handle"]]
    for step in commands["link"] + commands["replay"]:
        match step:
            case {"Compute": {"op": op, "from": sources, "to": to, "result": result}}:
                a, b, c = (slots[source] for source in sources)
                value = a if op == "cast" else (b if a else c) if op == "where" else OPS[op](a, b)
                slots[to] = value % 2 ** (32 if result.endswith("32") else 64)
            case {
                "Call": {
                    "function": function,
                    "first": first,
                    "count": count,
                    "returns": {"StatusAndValue": {"to": to}},
                }
            }:
                slots[to] = slots[function](*(slots[own] for own in commands["arguments"][first : first + count - 1]))
            case {"Patch": {"at": at, "bytes": size, "value": value}}:
                put(stream + at, size, slots[value])
            case {"Poke": {"address": address, "bytes": size, "value": value}}:
                put(slots[address], size, slots[value])
            case {"Peek": {"address": address, "to": to}}:
                slots[to] = number(slots[address])
            case {"Blit": {"to": to, "from": source, "bytes": size}}:
                ctypes.memmove(slots[to], slots[source], slots[size])
            case _:
                assert step == "Fence" or "Until" in step or "SkipUnchanged" in step, step
    card.gpu.queues[0].execute()
    assert number(symbols["slots"] + 8) == 1, "the queue has not signalled"
    return next(
        ctypes.string_at(address, own["bytes"])
        for own, address in zip(commands["buffers"], buffers, strict=True)
        if own["name"] == "out"
    )


def main():
    """The factors are small integers, whose sums are exact in any order."""
    a, b = (np.random.default_rng(0).integers(-8, 9, shape).astype("f2") for shape in [(72, 128), (128, 24)])
    with tempfile.TemporaryDirectory() as name:
        folder, program = Path(name), Path(__file__).with_name("product.uop")
        subprocess.check_output(["uopc", "encode", program, "--device=amd:gfx1100", "-o", folder])
        assert b"v_wmma_f32_16x16x16_f16" in subprocess.check_output(["llvm-objdump-19", "-d", *folder.glob("*.bin")])
        out = np.frombuffer(link_and_replay(Card(), folder, {"a": a, "b": b}), "f4")
    np.testing.assert_array_equal(out, (a.astype("f4") @ b.astype("f4")).ravel())
    print("a product with WMMA is right on the emulator")


main()
