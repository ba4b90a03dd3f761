"""Switches the loopback device of a network namespace. As a script: switch it on, then run the arguments."""

import fcntl
import os
import socket
import struct
import sys

SIOCSIFFLAGS = 0x8914


def switch(on):
    assert os.readlink("/proc/self/ns/net") != os.environ["HOST_NETWORK"], "not a private namespace"
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", on))


if __name__ == "__main__":
    switch(True)
    os.execvp(sys.argv[1], sys.argv[1:])
