"""The files of a recording. docs/format.md describes them.

Writing, inside the training process: launch/ finds a process's run folder, writer appends records to a journal, and
write/ turns full journals into Parquet parts. Reading, without torch: reader gives the tables of a run, live or not,
and read/ finds the files that hold each row right now. The other modules and journal/ serve both.
"""
