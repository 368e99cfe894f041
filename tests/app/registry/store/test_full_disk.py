"""A real server whose store is on a disk of 8 MiB: a tmpfs that only it sees."""

import shutil
import subprocess
import sys
from itertools import count

import pytest

from tests.support.server.registry_rig import TENANT_KEY, ask, upload
from tests.support.server.serving import serve, wait_until

PRIVATE = "unshare", "--user", "--map-root-user", "--mount"


@pytest.mark.soak
def test_no_one_can_fill_the_disk_for_the_others(model_folder, adapters, scores, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mounted = *PRIVATE, "sh", "-c", 'mount -t tmpfs -o size=8m none "$0" && exec "$@"', str(disk)
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    (tmp_path / "keys").write_text(f'[tenant]\nkey = "{TENANT_KEY}"\nrole = "admin"\nprefixes = ["tenant/"]\n')
    command = [*mounted, sys.executable, "-m", "loramux", "serve", str(model_folder)]
    flags = "--store", disk / "store", "--keys", tmp_path / "keys", "--sweep-after", 0.1

    def fill(prefix, **headers):
        replies = (upload(server, f"{prefix}/{n}", adapters[0], **headers) for n in count())
        return next((n, reply.json()["code"]) for n, reply in enumerate(replies) if not reply.is_success)

    with serve(model_folder, *flags, command=command) as server:
        tenants, code = fill("tenant", Authorization=f"Bearer {TENANT_KEY}")
        assert tenants > 10 and code == "quota_exceeded"
        others, code = fill("other")
        assert others > 2 * tenants and code == "store_full"
        assert ask(server, "tenant/0") == scores[0]
        for n in range(tenants):
            assert server.http.delete(f"/admin/adapters/tenant/{n}").status_code == 204
        wait_until(lambda: upload(server, "again", adapters[1]).is_success)
