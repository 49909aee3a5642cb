"""The collector's trust, kept in step with the public folder."""

import logging
import threading
from pathlib import Path

from wake_collector.record.trust import Trust, TrustError, trust_files

_log = logging.getLogger("wake.collector")


class LiveTrust:
    """Holds the `current` Trust, and loads it again when the files in the public folder change."""

    def __init__(self, public: Path) -> None:
        self._public = public
        self._lock = threading.Lock()
        self._files = self._stat_files()
        self._problem = ""
        self.current = Trust.load(public)

    def refresh(self) -> None:
        """Blocks. A folder that can't be read leaves the trust as it was, and is tried again at the next call."""
        with self._lock:
            try:
                if (files := self._stat_files()) != self._files:
                    self.current, self._files = Trust.load(self._public), files
                self._problem = ""
            except (OSError, TrustError) as error:
                if str(error) != self._problem:
                    _log.error("Keeping the signers and roots that were last read: %s", error)
                self._problem = str(error)

    def _stat_files(self) -> list[tuple[Path, int, int]]:
        return [(path, (stat := path.stat()).st_mtime_ns, stat.st_size) for path in trust_files(self._public)]
