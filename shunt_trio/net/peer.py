"""Which user of this machine is at the other end of a connection. Only Linux can say.

It asks the kernel for that one socket, by sock_diag(7), which takes microseconds. To read
/proc/net/tcp would take milliseconds.
"""

import ipaddress
import os
import socket
import struct
import sys
from functools import cache, cached_property
from typing import NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST = 4, 20, 1
_ANY = 0xFFFFFFFF  # as a set of states, and as a cookie
_HEAD = struct.Struct("=IHHII")
_ENDS = struct.Struct("!HH16s16s")
_OWNER = struct.Struct("=II")  # a uid and an inode
_ENDS_AT, _OWNER_AT = _HEAD.size + 4, _HEAD.size + 64

_End = tuple[str, int]


class Owner(NamedTuple):
    """The user that a socket belongs to, and the inode by which /proc knows the socket."""

    uid: int
    inode: int


class Peer:
    """The far end of one connection. The kernel is asked about it once, not for each request."""

    def __init__(self, theirs: _End, ours: _End) -> None:
        self.theirs = theirs
        self.ours = ours

    @cached_property
    def is_own_user(self) -> bool:
        """Whether it is a process of this process's user, or of root. It needs `is_possible`."""
        return uid_of(self.theirs, self.ours) in (0, os.geteuid())


def uid_of(peer: _End, ours: _End) -> int | None:
    """Return the user at the other end, or None if no process of this machine holds that end."""
    owner = _look_up(peer, ours)
    return owner.uid if owner else None


def listener_at(address: _End) -> Owner | None:
    """Return the owner of the socket that accepts connections to `address`, if there is one."""
    nobody = "::" if len(_packed(address[0])) == 16 else "0.0.0.0"
    return _look_up(address, (nobody, 0))


def _look_up(peer: _End, ours: _End) -> Owner | None:
    """Ask the kernel for the socket whose own end is `peer` and whose far end is `ours`."""
    source, destination = _packed(peer[0]), _packed(ours[0])
    family = socket.AF_INET if len(source) == 4 else socket.AF_INET6
    query = (
        struct.pack("=BBxxI", family, socket.IPPROTO_TCP, _ANY)
        + _ENDS.pack(peer[1], ours[1], source, destination)
        + struct.pack("=III", 0, _ANY, _ANY)
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        head = _HEAD.pack(_HEAD.size + len(query), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
        kernel.send(head + query)
        answer = kernel.recv(4096, socket.MSG_DONTWAIT)
    if _HEAD.unpack_from(answer)[1] != _SOCK_DIAG_BY_FAMILY:
        return None
    uid, inode = _OWNER.unpack_from(answer, _OWNER_AT)
    # The kernel may give a listener on that port instead. A closed socket has no inode, and uid 0.
    far_port = _ENDS.unpack_from(answer, _ENDS_AT)[1]
    return Owner(uid, inode) if inode and far_port == ours[1] else None


@cache
def is_possible() -> bool:
    """Return whether this system can tell which user is at the other end of a connection."""
    if sys.platform != "linux":
        return False
    try:
        with socket.create_server(("127.0.0.1", 0)) as server:
            ours = server.getsockname()
            with socket.create_connection(ours) as client:
                return uid_of(client.getsockname(), ours) is not None
    except OSError:
        return False


def _packed(host: str) -> bytes:
    """Return an IP address as 4 or 16 bytes. An IPv4 address inside an IPv6 one gives 4."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return (getattr(address, "ipv4_mapped", None) or address).packed
