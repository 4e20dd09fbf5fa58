"""Access control of clusters. Each test starts its own cluster, on loopback."""

import http.client
from pathlib import Path

import dask.config
import pytest
from distributed import Client, LocalCluster, Security

import gpstudy as gs
from gpstudy.study.execution.local_cluster import start_local_client

STUDY = {"claims": "views", "problems": [{"n": 6}]}


def test_local_cluster_accepts_only_its_own_client():
    with start_local_client(1) as client:
        scheduler = client.cluster.scheduler
        (worker,) = scheduler.workers.values()
        assert all(
            a.startswith("tls://") for a in (scheduler.address, worker.address, worker.nanny)
        )
        with pytest.raises(OSError, match=r"Timed out|TLS"):
            Client(scheduler.address, security=Security.temporary(), timeout=1)
        for port in (scheduler.http_server.port, worker.services["dashboard"]):
            for page in ("/info/main/workers.html", "/json/identity.json", "/health", "/metrics"):
                connection = http.client.HTTPConnection("127.0.0.1", port)
                connection.request("GET", page)
                assert connection.getresponse().status == 404
                connection.close()
        temporary_directory = next(
            p for p in Path(worker.local_directory).parents if "gpstudy-" in p.name
        )
        assert temporary_directory.stat().st_mode & 0o077 == 0
        assert not any(
            b"PRIVATE KEY" in p.read_bytes() for p in temporary_directory.rglob("*") if p.is_file()
        )
        assert "PRIVATE KEY" not in client.submit(lambda: str(__import__("os").environ)).result()


def test_scheduler_connection_uses_dask_tls_settings(tmp_path):
    security = Security.temporary()
    certificate, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    certificate.write_text(security.tls_client_cert)
    key.write_text(security.tls_client_key)
    settings = {
        "distributed.comm.tls.ca-file": str(certificate),
        "distributed.comm.tls.client.cert": str(certificate),
        "distributed.comm.tls.client.key": str(key),
    }
    with LocalCluster(
        n_workers=1,
        threads_per_worker=1,
        processes=False,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        security=security,
    ) as cluster:
        address = cluster.scheduler_address
        with pytest.raises(gs.InputError, match="needs ca-file"):
            gs.run(STUDY, scheduler=address)
        with dask.config.set(settings):
            assert gs.run(STUDY, scheduler=address).attrs["verdict"] == "pass"
            key.unlink()
            with pytest.raises(gs.InputError, match="settings cannot be used"):
                gs.run(STUDY, scheduler=address)
