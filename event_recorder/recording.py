from event_recorder.storage.reader import Reader, list_runs


class Recording(Reader):
    def __getattr__(self, n):
        return self.table(n)


def load(p="ignite_debug"):
    return Recording(list_runs(p)[0])
