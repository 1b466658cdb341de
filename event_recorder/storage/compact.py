"""Turn the journals of dead processes into Parquet."""

from dataclasses import dataclass, field

from event_recorder.storage.folder import RunFolder, exclusively
from event_recorder.storage.parts import write_empty_tables, write_parts
from event_recorder.storage.reader import Reader


@dataclass
class Compaction:
    journals: int = 0
    rows: int = 0
    live_processes: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


def compact(folder: RunFolder) -> Compaction:
    """Safe to kill and repeat: a journal goes only once its parts are complete, and the oldest goes first."""
    done = Compaction()
    with exclusively(folder.path):
        for process in Reader(folder.path, attempt="all").processes():
            manifest = process.manifest
            if process.state == "alive":
                done.live_processes.append(manifest.process)
                continue
            for index, journal in sorted(process.journals.items()):
                write_parts(folder, manifest.process, index, journal.tables)
                path = folder.journal(manifest.process, index)
                if journal.damage:
                    done.damaged.append(str(path))
                    manifest.incomplete = manifest.incomplete or f"{path.name} was damaged: {journal.damage}"
                    manifest.write(folder)
                    path.rename(path.with_suffix(".damaged"))
                else:
                    path.unlink()
                done.journals += 1
                done.rows += sum(table.num_rows for table in journal.tables.values())
            for scratch in folder.path.glob(f"*/.{manifest.process}-*.tmp"):
                scratch.unlink()
        write_empty_tables(folder)
    return done
