"""Starts each contender's ranks in the namespaces of scripts/with-nodes, and has them make calls.

The ranks wait on a Unix socket, so they use no CPU and no link while another contender is timed.
A rank says `started`, and then each timing takes three messages and their answers:

    OPERATION TYPE OP PRESCALE POSTSCALE ROOT COUNT...    ready, once the buffers are filled
    CALLS                                                 START END, in monotonic nanoseconds
    check                                                 right, or wrong
"""

import os
import shlex
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from cases import Case

HERE = Path(__file__).resolve().parent
TIMEOUT_SECONDS = 120


def address_of(node: int) -> str:
    return f"10.77.0.{node + 1}"


class Job:
    """One contender's ranks. `nodes` has each rank's node, and `cleanup` ends them."""

    def __init__(self, name: str, nodes: Sequence[int], cleanup: ExitStack) -> None:
        self.name = name
        self.nodes = nodes
        self.cleanup = cleanup
        self.folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        self.path = f"{self.folder}/referee"
        self.listener = cleanup.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.listener.settimeout(TIMEOUT_SECONDS)
        self.listener.bind(self.path)
        self.listener.listen()
        self.ranks: list[socket.socket] = []

    def start_ranks(self, command: Sequence[object], port: int) -> None:
        """Starts each rank with the variables that torchrun would set."""
        for rank, node in enumerate(self.nodes):
            variables = {
                "RANK": rank,
                "WORLD_SIZE": len(self.nodes),
                "GROUP_RANK": node,
                "GROUP_WORLD_SIZE": len(set(self.nodes)),
                "MASTER_ADDR": address_of(0),
                "MASTER_PORT": port,
                "GLOO_SOCKET_IFNAME": "wire",
                "TORCH_CPP_LOG_LEVEL": "ERROR",
            }
            self.start(node, command, variables)
        self.await_ranks()

    def start_mpirun(self, command: Sequence[object]) -> None:
        """Open MPI chooses its own algorithms, and uses shared memory inside a node."""
        hosts = [f"{address_of(node)}:{self.nodes.count(node)}" for node in sorted(set(self.nodes))]
        parameters = {
            "plm_rsh_agent": HERE / "enter-node",
            "plm_rsh_no_tree_spawn": 1,
            "pml": "ob1",
            "btl": "self,vader,tcp",
            "btl_tcp_if_include": "wire",
            "oob_tcp_if_include": "wire",
            "orte_tmpdir_base": self.folder,
            "mpi_yield_when_idle": int(len(self.nodes) > len(os.sched_getaffinity(0))),
        }
        mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--host", ",".join(hosts)]
        variables = {f"OMPI_MCA_{name}": value for name, value in parameters.items()}
        self.start(0, [*mpirun, *command], variables)
        self.await_ranks()

    def start(self, node: int, command: Sequence[object], variables: Mapping[str, object]) -> None:
        line = "exec " + shlex.join(str(word) for word in [*command, self.path])
        process = subprocess.Popen(
            [HERE / "enter-node", address_of(node), line],
            env={**os.environ, **{name: str(value) for name, value in variables.items()}},
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
        )
        self.cleanup.callback(end, process)

    def await_ranks(self) -> None:
        for _ in self.nodes:
            self.ranks.append(self.cleanup.enter_context(self.listener.accept()[0]))
            self.ranks[-1].settimeout(TIMEOUT_SECONDS)
        self.answers()

    def answers(self) -> list[str]:
        answers = [rank.recv(4096).decode() for rank in self.ranks]
        if not all(answers):
            sys.exit(f"a rank of {self.name} has ended")
        return answers

    def ask(self, message: str) -> list[str]:
        for rank in self.ranks:
            rank.send(message.encode())
        return self.answers()

    def time(self, case: Case, blocks: Sequence[int], root: int, calls: int) -> float:
        """The seconds for each call, from the first rank's start to the last rank's end."""
        words = [case.operation, case.element, case.op, case.prescale, case.postscale, root]
        self.ask(" ".join(map(str, words + [block // case.width for block in blocks])))
        instants = [int(word) for answer in self.ask(str(calls)) for word in answer.split()]
        if set(self.ask("check")) != {"right"}:
            sys.exit(f"{self.name} gave a wrong result for {case}")
        return (max(instants) - min(instants)) / 1e9 / calls


def end(process: subprocess.Popen[bytes]) -> None:
    """A rank ends by itself once its socket is closed, unless it is stuck in a call."""
    try:
        process.wait(10)
    except subprocess.TimeoutExpired:
        process.terminate()
        process.wait()
