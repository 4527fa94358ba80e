"""The names that object code needs from libraries. llvmlite lists no symbols, so their tables are read here."""

import struct
from collections.abc import Iterator

import llvmlite.binding as llvm

# Of each symbol: where its name starts, and its section or 0.
_ELF_SYMBOL, _MACH_SYMBOL = struct.Struct("=I2xH16x"), struct.Struct("=IxB10x")
_MACH_HEADER_BYTES, _MACH_SYMBOL_TABLE = 32, 2


def imports(code: bytes) -> Iterator[str]:
    """As C spells them. `code` is ELF on Linux, and Mach-O on macOS."""
    if code.startswith(b"\x7fELF"):
        symbols, names = _elf_tables(code)
        entries, prefix = _ELF_SYMBOL.iter_unpack(symbols), ""
    else:
        symbols, names = _mach_tables(code)
        entries, prefix = _MACH_SYMBOL.iter_unpack(symbols), "_"
    for start, section in entries:
        name = names[start:].partition(b"\0")[0].decode().removeprefix(prefix)
        if name and not section and name != "_GLOBAL_OFFSET_TABLE_":
            yield name


def _elf_tables(code: bytes) -> tuple[bytes, bytes]:
    file, wanted = llvm.ObjectFileRef.from_data(code), (b".symtab", b".strtab")
    tables = {section.name(): section.data() for section in file.sections() if section.name() in wanted}
    return tables[b".symtab"], tables[b".strtab"]


def _mach_tables(code: bytes) -> tuple[bytes, bytes]:
    """They are in no section. One of the commands after the header, each with its kind and size, points to them."""
    at = _MACH_HEADER_BYTES
    while (command := struct.unpack_from("=2I", code, at))[0] != _MACH_SYMBOL_TABLE:
        at += command[1]
    symbols, count, names, size = struct.unpack_from("=4I", code, at + 8)
    return code[symbols : symbols + count * _MACH_SYMBOL.size], code[names : names + size]
