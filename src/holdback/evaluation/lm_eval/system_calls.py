"""The seccomp filter of the sandbox.

RLIMIT_NPROC does not bind root, and RLIMIT_AS counts neither child processes nor memory held by the kernel,
so the calls that would get round them are refused outright.
"""

import errno
import struct

MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCHITECTURES = (0xC000003E, 0xC00000B7)
_REFUSED_CALLS = {
    "clone": (56, 220),
    "clone3": (435, 435),
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    # The user's kernel keyring is inherited across namespaces.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}

_LOAD, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x15, 0x35, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_FIRST_X32_CALL = 0x40000000


def seccomp_filter(machine: str) -> bytes:
    """A classic BPF program. Calls made through another ABI have other numbers, so they are all refused."""
    column = MACHINES.index(machine)
    refuse = _instruction(_RETURN, 0x00050000 | errno.EPERM)
    allow = _instruction(_RETURN, 0x7FFF0000)
    program = [
        _instruction(_LOAD, _ARCHITECTURE_OFFSET),
        _instruction(_JUMP_IF_EQUAL, _AUDIT_ARCHITECTURES[column], skip_if_true=1),
        refuse,
        _instruction(_LOAD, _NUMBER_OFFSET),
        _instruction(_JUMP_IF_AT_LEAST, _FIRST_X32_CALL, skip_if_false=1),
        refuse,
    ]
    for numbers in _REFUSED_CALLS.values():
        if (number := numbers[column]) is not None:
            program += [_instruction(_JUMP_IF_EQUAL, number, skip_if_false=1), refuse]
    return b"".join([*program, allow])


def _instruction(operation: int, operand: int, *, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", operation, skip_if_true, skip_if_false, operand)
