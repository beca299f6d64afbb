"""Serves a folder on loopback: `serve.py http PORT FOLDER`, `serve.py sftp PORT FOLDER LOGIN`."""

import asyncio
import json
import os
import sys


def http(port, folder):
    from aiohttp import web

    application = web.Application()
    application.router.add_static("/", folder, show_index=True)
    web.run_app(application, host="127.0.0.1", port=port, print=None)


def sftp(port, folder, login):
    import asyncssh

    class Passwords(asyncssh.SSHServer):
        def password_auth_supported(self):
            return True

        def validate_password(self, username, password):
            return [username, password] == json.loads(login)

    async def serve():
        listener = await asyncssh.listen(
            "127.0.0.1",
            port,
            config=None,
            server_factory=Passwords,
            server_host_keys=[asyncssh.generate_private_key("ssh-ed25519")],
            sftp_factory=lambda channel: asyncssh.SFTPServer(channel, chroot=os.fsencode(folder)),
        )
        await listener.wait_closed()

    asyncio.run(serve())


if __name__ == "__main__":
    {"http": http, "sftp": sftp}[sys.argv[1]](int(sys.argv[2]), *sys.argv[3:])
