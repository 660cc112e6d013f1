"""rosbag2's SQLite files. `rosbags` opens neither a truncated one nor a killed recorder's log."""

import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lidarseg_ros.io.bags.storage import Channel, DamageHandler, Record


def count_messages(path: Path) -> dict[Channel, int]:
    with _open_database(path, is_complete=True) as database:
        counts = dict(database.execute("SELECT topic_id, count(*) FROM messages GROUP BY 1"))
        return {channel: counts.get(key, 0) for key, channel in _read_channels(database).items()}


def read_records(
    path: Path, topics: Collection[str], is_indexed: bool, on_damage: DamageHandler
) -> Iterator[Record]:
    with _open_database(path, is_complete=is_indexed) as database:
        channels = {
            key: channel
            for key, channel in _read_channels(database).items()
            if not topics or channel.topic in topics
        }
        condition = f"topic_id IN ({','.join(str(int(key)) for key in channels)})"
        select = "SELECT id, topic_id, timestamp, data FROM messages WHERE"
        if is_indexed:
            # Only the ids are sorted: sorting whole rows would copy the data to a temporary file.
            query = f"SELECT id FROM messages WHERE {condition} ORDER BY timestamp, id"
            for row_id in database.execute(query):
                _, key, time, data = database.execute(f"{select} id = ?", row_id).fetchone()
                yield channels[key], time, data
            return
        # Row by row: a cursor reads ahead, and would lose the last complete row.
        last_id, query = -1, f"{select} id > ? AND {condition} ORDER BY id LIMIT 1"
        while row := database.execute(query, [last_id]).fetchone():
            last_id, key, time, data = row
            yield channels[key], time, data


@contextmanager
def _open_database(path: Path, is_complete: bool) -> Iterator[sqlite3.Connection]:
    has_log = path.with_name(f"{path.name}-wal").exists()
    uri = f"{path.absolute().as_uri()}?{'mode=ro' if has_log else 'immutable=1'}"
    with closing(sqlite3.connect(uri, uri=True, check_same_thread=False)) as database:
        if not is_complete:
            database.execute("PRAGMA writable_schema=ON")  # accepts a file shorter than its header
        yield database


def _read_channels(database: sqlite3.Connection) -> dict[int, Channel]:
    definitions = {
        row["topic_type"]: row["encoded_message_definition"]
        for row in _read_rows(database, "message_definitions")
    }
    return {
        row["id"]: Channel(
            row["name"],
            row["type"],
            row["serialization_format"] or "cdr",
            definitions.get(row["type"], ""),
            row.get("type_description_hash", ""),
            row.get("offered_qos_profiles", ""),
        )
        for row in _read_rows(database, "topics")
    }


def _read_rows(database: sqlite3.Connection, table: str) -> list[dict]:
    """The tables and their columns depend on the ROS distribution."""
    columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
    rows = database.execute(f"SELECT * FROM {table}") if columns else ()
    return [dict(zip(columns, row, strict=True)) for row in rows]
