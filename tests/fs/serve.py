"""Serves a folder on loopback: `serve.py http PORT FOLDER`, `serve.py sftp PORT FOLDER LOGIN`."""

import asyncio
import json
import os
import sys
from pathlib import Path


def http(port, folder):
    from aiohttp import web

    application = web.Application()
    application.router.add_static("/", folder, show_index=True)
    web.run_app(application, host="127.0.0.1", port=port, print=None)


def sftp(port, folder, login):
    """It notes its public keys, and each password login, in the current folder."""
    import asyncssh

    user, plain_user, secret = json.loads(login)
    keys = [asyncssh.generate_private_key(kind) for kind in ("ssh-ed25519", "ssh-rsa")]
    Path("host keys").write_bytes(b"".join(key.export_public_key() for key in keys))
    (logins := Path("logins")).touch()

    class Passwords(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            with logins.open("a") as log:
                print(username, file=log)
            return username in (user, plain_user) and password == secret

    class Files(asyncssh.SFTPServer):
        def posix_rename(self, source, target):
            if self.channel.get_extra_info("username") == plain_user:
                raise asyncssh.SFTPOpUnsupported("Opération non prise en charge")
            return super().posix_rename(source, target)

    async def serve():
        listener = await asyncssh.listen(
            "127.0.0.1",
            port,
            config=None,
            server_factory=Passwords,
            server_host_keys=keys,
            sftp_factory=lambda channel: Files(channel, chroot=os.fsencode(folder)),
        )
        await listener.wait_closed()

    asyncio.run(serve())


if __name__ == "__main__":
    {"http": http, "sftp": sftp}[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
