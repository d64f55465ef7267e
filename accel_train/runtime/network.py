"""The network interface on which the other machines of a run can reach this one."""

import ipaddress
import os
import socket

import psutil

VIRTUAL = ("docker", "virbr", "br-", "cni", "flannel")


def interface_to_peers() -> str | None:
    """None on one machine. Gloo would take the host name's address, which many systems map to 127.0.1.1."""
    main, world_size = os.environ.get("MASTER_ADDR"), os.environ.get("WORLD_SIZE")
    if not main or main == "localhost" or main.startswith("127.") or os.environ.get("LOCAL_WORLD_SIZE") == world_size:
        return None
    is_up = {name for name, status in psutil.net_if_stats().items() if status.isup}
    interfaces = {
        address.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET and name in is_up and not ipaddress.ip_address(address.address).is_loopback
    }
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
            route.connect((main, int(os.environ.get("MASTER_PORT", 1))))  # which sends nothing
            own = route.getsockname()[0]
    except OSError:  # IPv6, or a name that torch will complain of
        return None
    # The main machine may know its own name as a loopback address, and then has no route to go by.
    return interfaces.get(own) or next((name for name in interfaces.values() if not name.startswith(VIRTUAL)), None)
