"""Reads a kernel's PTX into statements whose operands are all numbers of registers. A constant gets a register too."""

import re
from typing import NamedTuple

SPECIAL_REGISTERS = ("%tid.x", "%laneid", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"))

_LABEL = re.compile(r"([$\w]+):(?!:)")
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^]]*\]|[^,\s][^,]*")
_HINTS = re.compile(r"::cta|\.(L[12]::\w+|nc|ca|cg|cs|wb|wt|volatile|relaxed|acquire|release|acq_rel|gpu|cta|sys)\b")


class UnknownInstruction(NotImplementedError):
    """The emulator never guesses."""


class Form(NamedTuple):
    """What decides an instruction's meaning."""

    opcode: str
    """Without cache hints and memory orders, which make no difference here."""
    sizes: tuple
    """How many registers each operand has. An address has two: its base and its offset."""


class Statement(NamedTuple):
    text: str
    form: Form
    operands: list
    guard: int
    """The predicate's register, or -1."""
    negated: bool
    label: str | None
    """Where a branch goes."""


class Program:
    def __init__(self, ptx):
        ptx = re.sub(r"//.*|\.loc\s.*", "", ptx.partition(".section")[0])
        self.name, header, body = re.search(r"\.entry (\w+)([^{]*)\{(.*)", ptx, re.DOTALL).groups()
        parameters = re.findall(r"\.param\s[^,)]*?(\w+)\s*[,)]", header)
        self.parameter_count = len(parameters)
        self.statements, self.labels, self.constants = [], {}, {}
        self.registers = {name: number for number, name in enumerate((*SPECIAL_REGISTERS, "_"))}
        self._symbols = {"global_smem": 0} | {name: 8 * number for number, name in enumerate(parameters)}
        self._declared = set()
        for text in body.split(";")[:-1]:
            text = text.lstrip("{} \t\n")
            while label := _LABEL.match(text):
                self.labels[label[1]], text = len(self.statements), text[label.end() :].lstrip("{} \t\n")
            if text.startswith(".reg"):
                self._declared.update(re.findall(r"[\s,](%?[a-zA-Z_]\w*)", text))
            elif text and not text.startswith(".pragma"):
                self.statements.append(self._statement(text))
        self.statements.append(self._statement("ret"))

    def _statement(self, text):
        negated, guard, opcode, rest = _STATEMENT.match(text).groups()
        label = rest.strip() if opcode.startswith("bra") else None
        groups = [] if label else [_names_in(operand) for operand in _OPERAND.findall(rest)]
        form = Form(_HINTS.sub("", opcode), tuple(map(len, groups)))
        operands = [self._register(name.strip(), text) for group in groups for name in group]
        return Statement(text, form, operands, self._register(guard, text) if guard else -1, bool(negated), label)

    def _register(self, name, text):
        if name not in self.registers:
            if name in self._symbols:
                self.constants[len(self.registers)] = self._symbols[name]
            elif name[:2] in ("0f", "0d"):
                self.constants[len(self.registers)] = int(name[2:], 16)
            elif re.fullmatch(r"-?(0x[\da-fA-F]+|\d+)U?", name):
                self.constants[len(self.registers)] = int(name.rstrip("U"), 0) % 2**64
            elif name not in self._declared and name.rstrip("0123456789") not in self._declared:
                raise UnknownInstruction(f"the emulator doesn't know the operand {name} of `{text}`")
            self.registers[name] = len(self.registers)
        return self.registers[name]


def _names_in(operand):
    if operand.startswith("["):
        base, _, offset = operand.strip("[]").partition("+")
        return [base, offset or "0"]
    return operand.strip("{}").split(",")
