"""`cohort.Parallel`: spawning, joining, and how a job ends."""

import os
import signal

import numpy as np
import pytest

import cohort
from support import BUILD, needs, run, script, spawn, started

TWO_RANKS = ["cohort", "run", "--nproc-per-node", "2"]


def test_forks_get_arguments_and_their_variables_and_print_once(capfd):
    print("before", end="")

    def body(rank, base, *, step):
        print(f"[{rank}]", end="")
        return base + step * rank, os.environ["RANK"]

    with cohort.Parallel("shm", nproc_per_node=2) as parallel:
        assert not cohort.is_initialized()
        assert parallel.run(body, 10, step=2) == [(10, "0"), (12, "1")]
        assert parallel.run(body, 0, step=0) == [(0, "0"), (0, "1")]
    assert sorted(capfd.readouterr().out) == sorted("before" + 2 * "[0][1]")


def test_a_workers_exception_reaches_the_parent_with_its_traceback():
    def body(rank):
        if rank == 1:
            raise ValueError("bad \udcff value")
        cohort.barrier()

    with pytest.raises(cohort.SpawnError, match="rank 1 threw .*ValueError: bad") as caught:
        spawn(body)
    assert caught.value.rank == 1
    assert "in body" in str(caught.value)


def test_bad_settings_are_named():
    with pytest.raises(cohort.Error, match="timout"):
        spawn(print, timout=3)
    with pytest.raises(cohort.Error, match="inside `with"):
        cohort.Parallel().run(print)


def test_fresh_interpreters_import_the_script_and_need_its_guard(tmp_path):
    source = """
        import cohort
        def add(rank, number):
            return __name__, cohort.all_reduce(number + rank)
        if {guard}:
            with cohort.Parallel("shm", 2, start_method="spawn") as parallel:
                print(parallel.run(add, 10))
        """
    output = run(script(tmp_path, source.format(guard='__name__ == "__main__"')))
    assert output == "[('__mp_main__', 21), ('__mp_main__', 21)]\n"
    assert "under `if __name__" in run(script(tmp_path, source.format(guard=True)), status=1)


def test_forks_compute_after_their_parent_has_used_openmp(tmp_path):
    command = script(
        tmp_path,
        """
        import cohort, torch
        work = lambda rank: float((torch.ones(2_000_000) + rank).sum())
        work(0)
        with cohort.Parallel("shm", 2) as parallel:
            print(parallel.run(work))
        """,
    )
    assert "[2000000.0, 4000000.0]" in run(command, OMP_NUM_THREADS=2)


def test_a_joined_rank_keeps_its_exception_and_the_others_hear_of_it(tmp_path):
    command = script(
        tmp_path,
        """
        import cohort
        def body(rank):
            cohort.barrier() if rank == 0 else {}["key"]
        try:
            with cohort.Parallel() as parallel:
                assert parallel.run(lambda rank: rank) == [0, 1]
                parallel.run(body)
        except Exception as error:
            print(type(error).__name__, str(error).splitlines()[0])
        """,
    )
    output = run([*TWO_RANKS, command[1]])
    assert "KeyError 'key'" in output
    assert "PeerError cohort: rank 1 threw an exception: KeyError: 'key'" in output


def interrupted(command, **variables):
    """Presses Ctrl-C in the process that prints its id, once that has begun to wait."""
    with started(command, **variables) as process:
        while "waiting" not in (line := process.stdout.readline()):
            assert line, "it never waited"
        os.kill(int(line.split()[-1]), signal.SIGINT)
        return process.communicate(timeout=30)[0], process.returncode


ANNOUNCE = """
        import cohort, os, signal, threading, time
        def announce(after=0.3):
            threading.Timer(after, lambda: print("waiting", os.getpid(), flush=True)).start()
"""


@pytest.mark.parametrize("wait", ["cohort.barrier()", "cohort.recv(bytearray(1))", "pass"])
def test_ctrl_c_ends_a_wait_for_a_busy_rank(tmp_path, wait):
    source = f"""{ANNOUNCE}
        with cohort.Parallel("shm"):
            if cohort.get_rank() == 1:
                time.sleep(100)
            # Setting a handler again, as Jupyter does for each cell, must not matter.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            announce()
            {wait}
        """
    output, status = interrupted([*TWO_RANKS, script(tmp_path, source)[1]])
    assert "KeyboardInterrupt" in output and "cannot end" not in output
    assert status != 0


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_start_up(tmp_path, rank):
    source = f"""{ANNOUNCE}
        announce()
        cohort.Parallel(init_method="file://{tmp_path}/meet?rank={rank}&world_size=2").__enter__()
        """
    output, status = interrupted(script(tmp_path, source), COHORT_INTERFACE="lo")
    assert output.endswith("KeyboardInterrupt\n")
    assert status == -signal.SIGINT


def test_ctrl_c_ends_a_spawning_parent(tmp_path):
    source = f"""{ANNOUNCE}
        def body(rank):
            if rank == 0:
                print("waiting", os.getppid(), flush=True)
            time.sleep(100)
        with cohort.Parallel("shm", 2) as parallel:
            parallel.run(body)
        """
    output, status = interrupted(script(tmp_path, source))
    assert output.endswith("KeyboardInterrupt\n")
    assert status == -signal.SIGINT


def test_the_programs_own_handler_of_ctrl_c_leaves_the_job_intact(tmp_path):
    source = f"""{ANNOUNCE}
        signal.signal(signal.SIGINT, lambda *_: print("asked to stop"))
        with cohort.Parallel("shm"):
            announce() if cohort.get_rank() == 0 else time.sleep(2)
            print("sum", cohort.all_reduce(1))
        """
    output, status = interrupted([*TWO_RANKS, script(tmp_path, source)[1]])
    assert (output.count("asked to stop"), output.count("sum 2"), status) == (1, 2, 0)


def test_pythons_stack_is_printed_before_a_stuck_process_is_ended(tmp_path):
    plugin = next(BUILD.glob("**/libcohort_hangs.so"), None)
    needs(plugin, "the C++ tests' plugins")
    source = f"""
        import array, cohort
        def exchange():
            cohort.all_reduce(array.array("f", range(2000)), timeout=0.2)
        with cohort.Parallel("{plugin}"):
            print("unflushed")
            exchange()
        """
    output = run(script(tmp_path, source), status=1)
    assert "all_reduce #1 at job.py:3 timed out" in output
    assert 'job.py", line 3 in exchange' in output
    assert "unflushed" in output


class Momentum:
    def __init__(self):
        self.total = 0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


@pytest.mark.parametrize("replacements", [0, 1])
def test_an_elastic_job_survives_rank_0_with_all_kinds_of_state(replacements):
    def body(_):
        weights, history, momentum = np.zeros(1000), [], Momentum()
        elastic = cohort.Elastic()
        for name, state in (("weights", weights), ("history", history), ("momentum", momentum)):
            elastic.track(name, state)

        def apply(gradient):
            np.add(weights, gradient, out=weights)
            history.append(elastic.step())
            momentum.total += 2

        def train():
            while elastic.step() < 20:
                if (cohort.get_rank(), elastic.step(), cohort.generation()) == (0, 7, 0):
                    os.kill(os.getpid(), signal.SIGKILL)
                work = cohort.all_reduce_async(np.full(1000, float(elastic.step())), "avg")
                work.add_done_callback(cohort.Work.wait)
                gradient = work.wait()
                elastic.commit(lambda gradient=gradient: apply(gradient))

        elastic.run(train)
        return set(weights), history, momentum.total, elastic.generation() > 0

    results = spawn(body, 3, min_ranks=2 + replacements, replace_ranks=replacements)
    assert results == [({190.0}, list(range(20)), 40, True)] * (2 + replacements)


def test_elastic_passes_the_programs_exception_and_refuses_immutable_state():
    elastic = cohort.Elastic(first_step=5)
    with pytest.raises(cohort.Error, match="put it into a dict"):
        elastic.track("best", 0.5)
    with pytest.raises(ZeroDivisionError):
        elastic.run(lambda: elastic.commit(lambda: 1 / 0))
    assert elastic.step() == 5
