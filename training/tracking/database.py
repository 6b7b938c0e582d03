"""Looks after a local SQLite store, which MLflow neither creates atomically nor lets move."""

import os
import re
import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote, urlparse
from urllib.request import url2pathname

import mlflow
import sqlalchemy

from keras_lbd.training.files import replacing
from keras_lbd.training.tracking import empty_store

ARTIFACTS_FOLDER = "mlruns"
PROXIED = "mlflow-artifacts:/"  # begins the place of files that a tracking server keeps

# Where MLflow keeps absolute paths. It has no call that changes them.
_PATH_COLUMNS = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def current_file() -> Path | None:
    """Returns the file of MLflow's current store, if that is a SQLite one."""
    match = re.fullmatch(r"sqlite:///([^?:][^?]*)", mlflow.get_tracking_uri())
    return Path(unquote(match[1])).absolute() if match else None


def create(file: Path) -> None:
    """Makes the store elsewhere first: MLflow cannot open one that it was stopped in making."""
    file.parent.mkdir(parents=True, exist_ok=True)
    content = empty_store.content()
    with replacing(file) as draft:
        draft.write_bytes(content)


def keep_files_here(run_id: str) -> None:
    """Puts a run's files beside a SQLite store, if its experiment would hand them to a server.

    An experiment that was made in MLflow's UI does, and a client of the file has no server.
    """
    if not (file := current_file()):
        return
    places = (("runs", "run_uuid"), ("logged_models", "source_run_id"))
    here = f"{file.with_name(ARTIFACTS_FOLDER)}/"
    with closing(sqlite3.connect(file, timeout=20)) as database, database:
        for table, key in places:
            column = _PATH_COLUMNS[table]
            chosen = f"WHERE {key} = :run AND instr({column}, :old) = 1"
            values = {"run": run_id, "old": PROXIED, "new": here}
            if database.execute(f"SELECT 1 FROM {table} {chosen}", values).fetchone():
                moved = f":new || substr({column}, length(:old) + 1)"
                database.execute(f"UPDATE {table} SET {column} = {moved} {chosen}", values)


def check_answers(uri: str, seconds: int) -> None:
    """Tries a database server once. MLflow would try in silence for over a minute and a half."""
    if urlparse(uri).scheme.partition("+")[0] in ("postgresql", "mysql", "mssql"):
        takes_limit = (
            sqlalchemy.make_url(uri).get_driver_name().startswith(("psycopg", "pymysql", "mysql"))
        )
        options = {"connect_timeout": seconds} if takes_limit else {}
        engine = sqlalchemy.create_engine(uri, connect_args=options, poolclass=sqlalchemy.NullPool)
        engine.connect().close()


def follow_move(file: Path) -> None:
    """Points a store whose folder was moved or copied at the artifacts that came with it."""
    if not os.access(file, os.W_OK):
        return
    here = file.with_name(ARTIFACTS_FOLDER)
    with closing(sqlite3.connect(file, timeout=20)) as database, database:
        query = "SELECT experiment_id, artifact_location FROM experiments"
        roots: dict[str, list[int]] = {}
        for number, location in database.execute(query).fetchall():
            if (location or "").endswith(f"/{ARTIFACTS_FOLDER}/{number}"):
                roots.setdefault(location.removesuffix(str(number)), []).append(number)
        for old, experiments in roots.items():
            if _has_moved(database, file, old, experiments):
                new = f"{here.as_uri() if old.startswith('file:') else here}/"
                for table, column in _PATH_COLUMNS.items():
                    database.execute(
                        f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                        f"WHERE instr({column}, :old) = 1",
                        {"old": old, "new": new},
                    )


def _has_moved(database: sqlite3.Connection, file: Path, root: str, experiments: list[int]) -> bool:
    """Returns whether `root` once lay beside the store.

    Its owner may have put it elsewhere on purpose.
    """
    here = file.with_name(ARTIFACTS_FOLDER)
    old = Path(url2pathname(urlparse(root).path) if root.startswith("file:") else root)
    if not old.is_absolute() or old.resolve() == here.resolve():
        return False
    # The default experiment's place is the folder in which the store was made.
    was_left = (old.parent / file.name).exists() or not old.parent.exists()
    if 0 in experiments and was_left and file.parent.samefile(Path.cwd()):
        return True
    runs = database.execute("SELECT experiment_id, run_uuid FROM runs").fetchall()
    return any((here / str(number) / run).is_dir() for number, run in runs if number in experiments)
