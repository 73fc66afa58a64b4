"""Runs a compiled kernel's PTX on the CPU, since Triton's interpreter has no bfloat16.

It knows the instructions of the matmul and no others. A program's threads run in step and copies
end at once, so it shows wrong arithmetic, layouts and addresses, but no races.
"""

import operator
import re
from itertools import product

import numpy as np
import torch

_TYPES = {"pred": "u1", "f16": "f2", "f32": "f4"} | {
    f"{kind}{8 * size}": f"{code}{size}"
    for kind, code in zip("bus", "uui", strict=True)
    for size in (1, 2, 4, 8)
}
_ARITHMETIC = (
    {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor")}
    | {"and": operator.and_, "or": operator.or_, "not": np.logical_not, "ex2": np.exp2}
    | {"min": np.minimum, "max": np.maximum, "div": operator.truediv, "mov": operator.pos}
    | dict.fromkeys(["mad", "fma"], lambda a, b, c: a * b + c)
)


def run(ptx, grid, arguments):
    """Programs run last first. A tensor is changed in place, and may not be overrun."""
    storages = {a.untyped_storage().data_ptr(): a for a in arguments if torch.is_tensor(a)}
    views = {
        at: torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy()
        for at, tensor in storages.items()
    }
    values = [a.data_ptr() if torch.is_tensor(a) else a for a in arguments]
    threads = int(re.search(r"\.reqntid (\d+)", ptx)[1])
    body = re.sub(r"//.*|^\s*(\.|[{}]\s*$).*", "", ptx[ptx.index(".reqntid") :], flags=re.M)
    code, labels = [], {}
    for label, guard, name, rest in re.findall(r"(\$\w+):|(?:@(\S+)\s+)?(\w[\w.:]*)([^;]*);", body):
        if label:
            labels[label] = len(code)
        else:
            operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|[^\s,]+", rest)
            code.append((guard, name.replace("::cta", "").split("."), operands))
    with np.errstate(all="ignore"):
        for place in reversed(list(product(*map(range, (*grid, 1, 1)[:3])))):
            known = {"%tid.x": np.arange(threads), "global_smem": 0}
            known |= {f"param_{index}": value for index, value in enumerate(values)}
            for axis, at, size in zip("xyz", place, (*grid, 1, 1), strict=False):
                known |= {f"%ctaid.{axis}": at, f"%nctaid.{axis}": size}
            Program(threads, known, views).run(code, labels)


def _from_bits(bits, kind):
    if kind == "bf16":
        return _from_bits(bits << 16, "f32")
    dtype = np.dtype(_TYPES[kind])
    return bits.astype(f"u{dtype.itemsize}").view(dtype)


def _to_bits(values, kind):
    if kind == "bf16":
        bits = _to_bits(values, "f32")
        return bits + 0x7FFF + (bits >> 16 & 1) >> 16 & 0xFFFF
    return values.astype(_TYPES[kind]).view(f"u{_TYPES[kind][1]}").astype("u8")


def _names(operand):
    return re.findall(r"[^\s,{}]+", operand)


class Program:
    def __init__(self, threads, known, memory):
        self.threads, self.memory, self.shared = threads, memory, np.full(1 << 18, 255, "u1")
        self.bits = {name: np.full(threads, value).astype("u8") for name, value in known.items()}

    def run(self, code, labels):
        at = 0
        while (name := code[at][1])[0] != "ret":
            (guard, _, operands), at = code[at], at + 1
            self.on = (self.get(guard.lstrip("!") or "1", "pred") & 1) != guard.startswith("!")
            if name[0] == "bra":
                assert self.on.all() or not self.on.any(), "threads part"
                at = labels[operands[0]] if self.on[0] else at
            elif name[0] not in ("bar", "fence") and not re.search("_group|fence", str(name)):
                getattr(self, f"do_{name[0]}", self.arithmetic)(name, *operands)

    def get(self, operand, kind="b64"):
        if re.match(r"-?\d", operand):
            number = int(operand.rstrip("U").replace("0f", "0x", operand[:2] == "0f"), 0)
            return _from_bits(np.full(self.threads, number % 2**64, "u8"), kind)
        return _from_bits(self.bits.get(operand, np.zeros(self.threads, "u8")), kind)

    def set(self, operand, values, kind="b64"):
        self.bits[operand] = np.where(self.on, _to_bits(values, kind), self.get(operand))

    def gather(self, operand, kind):
        """A vector of registers, as [threads, elements]."""
        return np.stack([self.get(name, kind) for name in _names(operand)], axis=1)

    def scatter(self, operand, values, kind):
        for name, column in zip(_names(operand), values.T, strict=True):
            self.set(name, column, kind)

    def pairs(self, operand, kind):
        return _from_bits(self.gather(operand, "b32").view("u2").astype("u8"), kind)

    def access(self, name, operand, size, on):
        """An array, and the places in it of the bytes of the threads that are `on`."""
        at = sum(self.get(term, "s64") for term in re.findall(r"[^][+\s]+", operand))[on]
        assert not (at % size).any(), f"{name} is misaligned"
        if name == "shared":
            return self.shared, at[:, None] % 2**32 + np.arange(size)
        places = np.zeros((0, size), int)
        for start, array in self.memory.items():
            if ((start <= at) & (at + size <= start + len(array))).all():
                return array, at[:, None] - start + np.arange(size) if len(at) else places
        raise AssertionError("an access is out of bounds")

    def read(self, space, operand, size, on):
        array, places = self.access(space, operand, size, on)
        data = np.zeros((self.threads, size), "u1")
        data[on] = array[places]
        return data

    def write(self, space, operand, data):
        array, places = self.access(space, operand, data.shape[1], self.on)
        array[places] = data[self.on]

    def arithmetic(self, name, out, *operands):
        kind, function = name[-1], _ARITHMETIC[name[0]]
        assert "hi" not in name
        if kind.endswith("x2"):
            values = function(*(self.pairs(each, kind[:-2]).astype("f8") for each in operands))
            return self.scatter(out, _to_bits(values, kind[:-2]).astype("u2").view("u4"), "b32")
        result = f"{kind[0]}{2 * int(kind[1:])}" if "wide" in name else kind
        kinds, wide = (kind, kind, result), "f8" if "f" in kind else "i8" if "s" in kind else "u8"
        values = (self.get(*each).astype(wide) for each in zip(operands, kinds, strict=False))
        return self.set(out, function(*values), result)

    def do_mov(self, name, out, source):
        whole, count = name[-1], len(_names(out) + _names(source)) - 1
        part = f"b{int(whole[1:]) // count}" if count > 1 else whole
        before, after = (part, whole) if len(_names(out)) == 1 else (whole, part)
        self.scatter(out, self.gather(source, before).view(_TYPES[after]), after)

    def do_cvt(self, name, out, *sources):
        kind, values = name[-2], [self.get(source, name[-1]) for source in sources]
        if kind.endswith("x2"):
            self.set(out, _to_bits(values[0], kind[:-2]) << 16 | _to_bits(values[1], kind[:-2]))
        elif kind[0] == "s":  # The sign fills a wider register.
            self.set(out, values[0].astype(_TYPES[kind]), "s64")
        else:
            self.set(out, values[0], kind)

    def do_shl(self, name, out, source, by):
        self.set(out, self.get(source) << self.get(by, "u32"), name[-1])

    def do_shr(self, name, out, source, by):
        values = self.get(source, name[-1])
        self.set(out, values >> self.get(by, "u32").astype(values.dtype), name[-1])

    def do_bfe(self, name, out, source, start, length):
        spare = int(name[-1][1:]) - int(length)
        self.set(out, self.get(source, name[-1]) << spare - int(start) >> spare, name[-1])

    def do_prmt(self, name, out, low, high, selector):
        assert name == ["prmt", "b32"]
        digits = (self.get(selector, "s64")[:, None] >> np.arange(0, 16, 4)) & 15
        picked = np.take_along_axis(self.gather(f"{low} {high}", "b32").view("i1"), digits & 7, 1)
        self.scatter(out, np.where(digits > 7, picked >> 7, picked).view("u4"), "b32")

    def do_setp(self, name, out, *operands):
        values = (self.get(each, name[-1]) for each in operands)
        self.set(out, getattr(operator, name[1])(*values), "pred")

    def do_selp(self, name, out, yes, no, choice):
        self.set(out, np.where(self.get(choice) & 1, self.get(yes), self.get(no)))

    def do_ld(self, name, out, address):
        if name[1] == "param":
            return self.set(out, self.get(re.search(r"param_\d+", address)[0]))
        size = len(_names(out)) * int(name[-1][1:]) // 8
        data = self.read(name[1], address, size, self.on)
        return self.scatter(out, data.view(_TYPES[name[-1]]), name[-1])

    def do_st(self, name, address, source):
        self.write(name[1], address, self.gather(source, name[-1]).view("u1"))

    def do_cp(self, name, destination, source, size, wanted):
        on = self.on & (self.get(wanted) > 0)
        self.write("shared", destination, self.read("global", source, int(size, 0), on))

    def do_atom(self, name, out, address, amount):
        assert ("add" in name, self.on.sum()) == (True, 1)
        old = self.read("global", address, 4, self.on).view("u4")
        self.write("global", address, (old + self.gather(amount, "u32")).view("u1"))
        self.scatter(out, old, "u32")

    def do_shfl(self, name, out, source, lane, *_):
        thread, lane = np.arange(self.threads), self.get(lane, "s32") & 31
        self.set(
            out, self.get(source)[{"bfly": thread ^ lane, "idx": thread & ~31 | lane}[name[2]]]
        )

    def do_redux(self, name, out, source, _):
        by_warp = self.get(source, name[-1]).reshape(-1, 32)
        self.set(out, _ARITHMETIC[name[2]].reduce(by_warp, 1).repeat(32), name[-1])

    def _matrices(self, name, address, count):
        """The places in shared memory of each thread's two elements of each 8 by 8 matrix."""
        _, places = self.access("shared", address, 16, self.on)
        places = places.reshape(-1, 4, 8, 8, 2)[:, :count]
        places = places.swapaxes(2, 3) if "trans" in name else places
        return places.reshape(-1, count, 32, 4).swapaxes(1, 2).reshape(self.threads, -1).copy()

    def do_ldmatrix(self, name, out, address):
        places = self._matrices(name, address, len(_names(out)))
        self.scatter(out, self.shared[places].view("u4"), "b32")

    def do_stmatrix(self, name, address, source):
        places = self._matrices(name, address, len(_names(source)))
        self.shared[places] = self.gather(source, "b32").view("u1")

    def _in_registers(self, operand, kind):
        """Each warp's [16, 16]."""
        tiles = self.pairs(operand, kind).reshape(-1, 8, 4, 2, 2, 2)
        return tiles.transpose(0, 4, 1, 3, 2, 5).reshape(-1, 16, 16)

    def _in_shared(self, descriptor, row, kind):
        """For each warp, 16 elements of those rows, which lie in 128 swizzled bytes each."""
        word, row = self.get(descriptor, "s64")[::32, None, None], row[..., None]
        assert (word >> 62 == 1).all()
        at = (word % 2**14 + (word >> 32) % 2**14 * (row // 8)) * 16 + row % 8 * 128
        at = at + 2 * np.arange(16)
        return _from_bits(self.shared.view("u2")[(at ^ (at >> 7 & 7) << 4) // 2].astype("u8"), kind)

    def _multiply(self, out, left, right, sums):
        products = (left.astype("f8") @ right).reshape(len(left), 2, 8, -1, 4, 2)
        products = products.transpose(0, 2, 4, 3, 1, 5).reshape(self.threads, -1)
        self.scatter(out, products + sums, "f32")

    def do_mma(self, name, out, left, right, sums):
        right = self.pairs(right, name[-2]).reshape(-1, 8, 4, 2, 2).transpose(0, 3, 2, 4, 1)
        left = self._in_registers(left, name[-2])
        self._multiply(out, left, right.reshape(-1, 16, 8), self.gather(sums, "f32"))

    def do_wgmma(self, name, out, left, right, keep, *options):
        assert options in (("1", "1", "0"), ("1", "1", "0", "0")), "scaled or transposed"
        kind, rows = name[-1], np.arange(self.threads // 2).reshape(-1, 16) % 64
        left = self._in_registers(left, kind) if "{" in left else self._in_shared(left, rows, kind)
        right = self._in_shared(right, np.arange(2 * len(_names(out))), kind).swapaxes(1, 2)
        sums = np.where(self.get(keep)[:, None] & 1, self.gather(out, "f32"), 0)
        self._multiply(out, left, right, sums)
