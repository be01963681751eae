import http.server
import threading
import types
import urllib.parse

import pytest


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves `server.files`, `{"/path": bytes}`, at `server.url`, to an empty cache."""
    monkeypatch.setenv("T5X_LITE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    state = types.SimpleNamespace(files={}, asked=[], missing_bytes=0)

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
            state.asked.append(path)
            if path not in state.files:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(state.files[path]) + state.missing_bytes))
            self.end_headers()
            self.wfile.write(state.files[path])

        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        state.url = f"http://127.0.0.1:{listener.server_port}"
        state.stop = lambda: (listener.shutdown(), listener.server_close())
        yield state
        listener.shutdown()
