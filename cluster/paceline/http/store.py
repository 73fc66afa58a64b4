"""What an ingress remembers of the Responses API, in its own memory."""

import hashlib
import json
import threading
from collections import OrderedDict

from starlette.datastructures import Headers

from paceline.http.access import given_keys

_ENTRY_BYTES = 256  # A key, two object headers and a place in the dictionary.


class Store:
    """Drops what was used least recently, once it holds more than `capacity` bytes."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.size = capacity, 0
        self._entries, self._lock = OrderedDict[bytes, bytes](), threading.Lock()

    def get(self, key: bytes) -> bytes | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, value: bytes) -> None:
        if len(value) + _ENTRY_BYTES > self.capacity:
            return
        with self._lock:
            self._drop(key)
            self._entries[key] = value
            self.size += len(value) + _ENTRY_BYTES
            while self.size > self.capacity:
                self._drop(next(iter(self._entries)))

    def delete(self, key: bytes) -> None:
        with self._lock:
            self._drop(key)

    def _drop(self, key: bytes) -> None:
        if (value := self._entries.pop(key, None)) is not None:
            self.size -= len(value) + _ENTRY_BYTES


class UserStore:
    """One user's entries. To a request with another API key or salt, they do not exist."""

    def __init__(self, store: Store, headers: Headers, cache_salt: str) -> None:
        self._store, self._user = store, (sorted(set(given_keys(headers)) - {""}), cache_salt)
        self.enabled = store.capacity > 0

    def get(self, name: str) -> bytes | None:
        return self._store.get(self._key(name))

    def put(self, name: str, value: bytes) -> None:
        self._store.put(self._key(name), value)

    def delete(self, name: str) -> None:
        self._store.delete(self._key(name))

    def _key(self, name: str) -> bytes:
        return hashlib.sha256(json.dumps([self._user, name]).encode()).digest()
