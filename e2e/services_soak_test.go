//go:build soak

package e2e

import (
	"net/http"
	"testing"
)

// buildService makes the template "service" from Debian's packages.
func buildService(t *testing.T, dockerfile, recipe string) *node {
	skipInLab(t, "Debian's servers take too long to start there")
	n := newNode(t)
	n.build(writeTree(t, map[string]string{
		"Dockerfile":    "FROM " + baseImage(t, "services") + "\n" + dockerfile,
		"template.yaml": "name: service\ndockerfile: Dockerfile\nnetwork: none\n" + recipe,
	}))
	return n
}

func TestSoakPostgreSQLClonesDiverge(t *testing.T) {
	n := buildService(t, "VOLUME /var/lib/postgresql\nSTOPSIGNAL SIGINT\nUSER postgres\nENV PGHOST=/tmp\n", `
start: set -- $(pg_lsclusters -h); exec /usr/lib/postgresql/$1/bin/postgres -k /tmp -c ssl=off -c config_file=/etc/postgresql/$1/main/postgresql.conf
ready: {command: [pg_isready]}
warmup: [psql, -c, "create table notes as select 'warm' as note"]
`)
	ids := []string{n.start("service").ID, n.start("service").ID}
	for _, id := range ids {
		n.sh(id, `psql -c "insert into notes values ('$(hostname)')" -c checkpoint`)
	}
	for _, id := range ids {
		assertEqual(t, "notes", n.sh(id, `psql -Atc "select note from notes"; findmnt -no FSTYPE -T /var/lib/postgresql`), "warm\n"+id+"\next4")
	}
}

func TestSoakSystemdRunsAndRestartsAUnit(t *testing.T) {
	n := buildService(t, `
RUN systemctl mask postgresql.service postgresql@.service docker.service docker.socket containerd.service
COPY <<UNIT /etc/systemd/system/web.service
[Service]
ExecStart=/bin/busybox httpd -f -p 8080 -h /etc
Restart=always
[Install]
WantedBy=multi-user.target
UNIT
RUN systemctl enable web.service
STOPSIGNAL SIGRTMIN+3
ENTRYPOINT ["/sbin/init"]
`, `
start: image
pid1: true
ready: {command: systemctl is-system-running --wait || ! systemctl --failed, tcp: 8080}
`)
	id := n.start("service", "--secret", "id=s,env=PATH").ID
	assertEqual(t, "state", n.sh(id, "cat /proc/1/comm; systemctl is-system-running; ls /run/secrets"), "systemd\nrunning\ns")
	const mainPID = "systemctl show -P MainPID web"
	first := n.sh(id, mainPID)
	second := n.sh(id, "systemctl restart web; "+mainPID)
	n.sh(id, "kill -9 "+second)
	eventually(t, "systemd has started the unit again", func() bool {
		pid := n.sh(id, mainPID)
		return pid != "0" && pid != second
	})
	assertEqual(t, "a restart gives a new process", first != second, true)
	n.sh(id, "until busybox wget -qO- http://127.0.0.1:8080/hostname; do sleep 1; done")
}

func TestSoakDockerRunsAContainerBehindTheAllowlist(t *testing.T) {
	n := buildService(t, "VOLUME /var/lib/docker\n", `
# dockerd gives a containerd of its own less time to start than an emulator may need.
start: containerd & until [ -S /run/containerd/containerd.sock ]; do sleep 1; done; exec dockerd
ready: {command: [docker, info], timeout: 15m}
warmup: tar -C /bin -c busybox | docker import - box
`)
	allowed, other := newGreeter(t), newGreeter(t)
	info := n.start("service", "--allow", allowed.entry, "-p", "0:8081")
	assertEqual(t, "storage", n.sh(info.ID, "modprobe br_netfilter; modprobe fs-squashfs; modprobe ext4; docker info -f '{{.Driver}}'"), "overlay2")
	got := n.sh(info.ID, `docker run --rm box /busybox sh -c '/busybox ip route; /busybox wget -qO- `+allowed.url+`; /busybox wget -qO- `+other.url+` 2>&1 || true'`)
	assertContains(t, got, "default via 172.17.0.1", "hello", "Connection refused")
	assertEqual(t, "connections to the other server", other.connections.Load(), 0)

	n.sh(info.ID, "docker run -d -p 8081:80 box /busybox httpd -f -h /etc")
	eventually(t, "the container's port answers on the host", func() bool {
		reply, err := http.Get("http://" + info.Ports[0].Address + "/hostname")
		return err == nil && reply.Body.Close() == nil && reply.StatusCode == http.StatusOK
	})
}
