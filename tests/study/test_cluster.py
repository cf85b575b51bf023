"""A real Dask cluster and a real PostgreSQL server, both on 127.0.0.1, each losing a worker."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import quote

import optuna
import pytest
from distributed import Client

from tests.study.helpers import STUDY, TUNE, hanging_process, records, rows, wait_for
from tests.zoo.workspace import SCRIPT

SECRET = "hunter2"
PASSWORD = f"{SECRET}@/:{SECRET}"


@contextmanager
def process(*arguments, **options):
    with subprocess.Popen(arguments, **options) as started:
        try:
            yield started
        finally:
            started.kill()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture
def scheduler(folder, tmp_path_factory):
    """Two workers that run in another folder, where the user's module is not."""
    elsewhere = tmp_path_factory.mktemp("cluster")
    dask = [sys.executable, "-m", "dask"]
    flags = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    flags += ["--scheduler-file", "scheduler.json"]
    options = {"cwd": elsewhere, "env": os.environ | {"BRIDGE_ORDERS": str(folder)}}
    with ExitStack() as stack:
        stack.enter_context(process(*dask, "scheduler", "--port", "0", *flags, **options))
        for _ in range(2):
            stack.enter_context(process(*dask, "worker", "--no-nanny", "--nthreads", "2", *flags, **options))
        with Client(scheduler_file=str(elsewhere / "scheduler.json"), set_as_default=False) as client:
            client.wait_for_workers(2, timeout=120)
        yield json.loads((elsewhere / "scheduler.json").read_text())["address"]


@pytest.fixture(scope="module")
def database():
    """The URL, with a password, of a server started for these tests."""
    found = [*sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")), shutil.which("initdb")]
    if found[0] is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("PostgreSQL is not installed")
    programs, port = Path(found[0]).parent, free_port()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "password").write_text(PASSWORD)
        options = {"cwd": home, "check": True}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            options["user"] = "nobody"
            for path in (home, Path(home, "password")):
                shutil.chown(path, "nobody")
        login = ["--username=ada", "--pwfile=password", "--auth=scram-sha-256"]
        subprocess.run(
            [programs / "initdb", "data", *login, "--no-sync", "--no-locale", "-E", "UTF8"], **options
        )
        control = [programs / "pg_ctl", "--pgdata=data", "--log=log"]
        subprocess.run([*control, "start", "-o", f"-h 127.0.0.1 -p {port} -k '' -F"], **options)
        yield f"postgresql://ada:{quote(PASSWORD, safe='')}@127.0.0.1:{port}/postgres"
        subprocess.run([*control, "stop", "--mode=immediate"], **options)


def leaks(folder):
    return [path for path in folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_dask_gives_the_local_results_though_a_worker_is_killed(command, folder, scheduler, monkeypatch):
    (folder / "study.yml").write_text(STUDY + "gif: true\n")
    command("study study.yml --out local --seeds 3")
    (folder / "hang-1").touch()
    with ThreadPoolExecutor() as threads:
        killed = threads.submit(lambda: os.kill(hanging_process(folder), signal.SIGKILL))
        command(f"study study.yml --out cluster --seeds 3 --scheduler {scheduler} --jobs 4")
        killed.result()
    assert records("cluster") == records("local")
    assert (folder / "cluster/agent.gif").exists()

    # The surviving worker takes up the user's edited module.
    with (folder / "bridge.py").open("a") as file:
        file.write("fell = lambda t: 'other'\n")
    command(f"{TUNE} --trials 2 --seeds 1 --final-seeds 1 --scheduler {scheduler}")
    split = [record["partitions"] for record in records("out").values() if record["partitions"]]
    assert {partitions["fall"]["arrivals"] for partitions in split} == {0}

    # Stopping a study stops its runs, even that which only waits for its turn.
    with Client(scheduler, set_as_default=False) as client:

        def running():
            return sum(client.run(lambda dask_worker: len(dask_worker.active_keys)).values())

        def interrupt(*_):
            wait_for(lambda: running() == 2)
            raise KeyboardInterrupt

        monkeypatch.setattr("sb3_mrm.study.run.runner.as_completed", interrupt)
        command(f"study study.yml --out long -n 1e9 --scheduler {scheduler} --jobs 2", 130)
        wait_for(lambda: not running())


def test_two_machines_share_a_search_and_the_dead_ones_trial_is_recovered(command, folder, database):
    line = f"{TUNE} --trials 4 --seeds 2 --final-seeds 1 --storage {database} --heartbeat 1"
    storage = optuna.storages.RDBStorage(database.replace("postgresql:", "postgresql+psycopg:"))

    def states():
        (name,) = optuna.get_all_study_names(storage)
        return [trial.state.name for trial in optuna.load_study(study_name=name, storage=storage).trials]

    def kill_once_the_other_has_worked(machine):
        wait_for(lambda: "COMPLETE" in states())
        machine.kill()

    (folder / "hang-1").touch()
    with (
        (folder / "printed.txt").open("w") as log,
        process(SCRIPT, *line.split(), "--out", "other", stdout=log, stderr=log) as machine,
        ThreadPoolExecutor() as threads,
    ):
        hanging_process(folder)
        killed = threads.submit(kill_once_the_other_has_worked, machine)
        printed = command(line)
        killed.result()

    assert states() == ["FAIL"] + ["COMPLETE"] * 4
    assert "0.25" in [row["quota fall"] for row in rows("out/trials.csv")]
    assert SECRET not in printed
    assert not leaks(folder)


def test_the_zoos_search_saves_no_password(command, folder, database, monkeypatch):
    line = f"train --algo dqn --env Bridge-v0 --gym-packages bridge -conf zoo.yml --storage {database}"
    line += " --study-name zoo -params learning_starts:1000"
    monkeypatch.setattr(sys, "orig_argv", ["sb3-mrm", *line.split()])
    printed = command(f"{line} -optimize --n-trials 1 --no-optim-plots") + command(f"{line} --trial-id 0")
    storage = database.replace("postgresql:", "postgresql+psycopg:")
    printed += str(optuna.load_study(study_name="zoo", storage=storage).user_attrs)
    optuna.delete_study(study_name="zoo", storage=storage)
    assert "127.0.0.1" in (folder / "logs/dqn/Bridge-v0_1/Bridge-v0/command.txt").read_text()
    assert SECRET not in printed
    assert not leaks(folder)


def test_errors_show_no_password(command, database, capsys):
    for url in (database.replace("ada:", "eve:"), f"{database}?password={SECRET}"):
        printed = command(f"{TUNE} --trials 1 --storage {url}", 2)
        assert "--storage: cannot open" in printed
        assert SECRET not in printed
    for url in (database.replace("://", ":/"), database.replace("127.0.0.1:", "127.0.0.1:port")):
        assert SECRET not in command(f"{TUNE} --trials 1 --storage {url}", 2)
    with pytest.raises(SystemExit):
        command(f"{TUNE} --trials 1 --storrage {database}")
    printed = capsys.readouterr().err
    assert "ada@127.0.0.1" in printed
    assert SECRET not in printed
