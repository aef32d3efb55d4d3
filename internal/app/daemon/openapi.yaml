openapi: 3.1.0
info:
  title: sbxkit node daemon
  version: "1"
  description: |
    Served on a Unix socket that only the daemon's user and root can open. Unknown
    fields in a request are errors. Responses may gain fields.
paths:
  /healthz:
    get:
      operationId: health
      summary: The daemon is alive
      responses:
        "200": {$ref: "#/components/responses/Text"}
  /readyz:
    get:
      operationId: readiness
      summary: Every wanted template has been restored, and its pool has been full
      responses:
        "200": {$ref: "#/components/responses/Text"}
        "503": {$ref: "#/components/responses/Text"}
  /metrics:
    get:
      operationId: metrics
      summary: Prometheus metrics
      responses:
        "200": {$ref: "#/components/responses/Text"}
        default: {$ref: "#/components/responses/Error"}
  /openapi.yaml:
    get:
      operationId: describeAPI
      summary: This file
      responses:
        "200":
          description: The API's description.
          content: {application/yaml: {}}
  /v1/pools:
    get:
      operationId: listPools
      summary: Describe the pools
      responses:
        "200": {$ref: "#/components/responses/Pools"}
  /v1/room:
    get:
      operationId: room
      summary: Give the host's limits, what its sandboxes take, and what is free
      responses:
        "200":
          description: The room now. Use is up to two seconds old.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Room"}
        default: {$ref: "#/components/responses/Error"}
  /v1/refresh:
    post:
      operationId: refresh
      summary: Read the list of templates and resolve their tags now
      description: Returns when each new version has one warm sandbox.
      responses:
        "200": {$ref: "#/components/responses/Pools"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes:
    get:
      operationId: listSandboxes
      summary: List sandboxes that run, are paused or failed lately, oldest first
      parameters:
        - name: filter
          in: query
          description: label=KEY[=VALUE], name=NAME, template=REF or state=STATE. Any other term or parameter is an error.
          schema: {type: array, items: {type: string}}
      responses:
        "200":
          description: The sandboxes, whoever started them.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Sandbox"}}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: claim
      summary: Claim a sandbox
      description: Takes one from the template's pool, or else restores one. Returns when it is ready.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Claim"}
      responses:
        "201": {$ref: "#/components/responses/Sandbox"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      operationId: getSandbox
      summary: Describe a sandbox
      responses:
        "200": {$ref: "#/components/responses/Sandbox"}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: stop
      summary: Stop a sandbox and remove its files
      responses:
        "204": {description: It is gone.}
        default: {$ref: "#/components/responses/Error"}
    patch:
      operationId: update
      summary: Change the time-to-live, allowlist and ports, wholly or not at all
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Update"}
      responses:
        "200": {$ref: "#/components/responses/Sandbox"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/stats:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      operationId: stats
      summary: Say what the sandbox uses, as the host sees it
      responses:
        "200":
          description: Its use.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Stats"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/snapshot:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      operationId: snapshot
      summary: Store the sandbox as a template; it goes on
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/SnapshotOptions"}
      responses:
        "200":
          description: What was stored.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Snapshot"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/pause:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      operationId: pause
      summary: Save the sandbox, and end its processes on the host; after an error it runs on
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/SnapshotOptions"}
      responses:
        "200":
          description: What was saved.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Snapshot"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/fork:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      operationId: fork
      summary: Clone the sandbox as it is now
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Fork"}
      responses:
        "201":
          description: The clones, all ready.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Sandbox"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/resume:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      operationId: resume
      summary: Run a paused sandbox again; one that runs is returned as it is
      requestBody:
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Options"}
      responses:
        "200": {$ref: "#/components/responses/Sandbox"}
        default: {$ref: "#/components/responses/Error"}
  /v1/resume:
    post:
      operationId: resumeStored
      summary: Run a sandbox that a pause has stored, with only what this request grants
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Resume"}
      responses:
        "200": {$ref: "#/components/responses/Sandbox"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/ttl:
    parameters: [{$ref: "#/components/parameters/ID"}]
    put:
      operationId: setTTL
      summary: Stop the sandbox that long from now, or with "0s", never
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/TTL"}
      responses:
        "200": {$ref: "#/components/responses/Sandbox"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/exec:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      operationId: exec
      summary: Run a command
      description: |
        The request is a Command, then any number of Inputs, which apply in order.
        Its end is the end of stdin. The response is an Event a line, sent while
        the request is still open, so a client that sends much must also read.
        Closing the connection kills the command's process group, unless it is detached.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Command"}
          application/x-ndjson:
            schema:
              oneOf: [{$ref: "#/components/schemas/Command"}, {$ref: "#/components/schemas/Input"}]
      responses:
        "200":
          description: Events, of which the last has exit or error.
          content:
            application/x-ndjson:
              schema: {$ref: "#/components/schemas/Event"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/file:
    parameters: [{$ref: "#/components/parameters/ID"}, {$ref: "#/components/parameters/Path"}]
    get:
      operationId: readFile
      summary: Read a file
      description: Past 64 MiB it streams, and a failure breaks the connection.
      parameters:
        - {name: limit, in: query, description: Refuses a file of more bytes than this., schema: {type: integer, minimum: 0}}
      responses:
        "200":
          description: Its content.
          content: {application/octet-stream: {}}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: writeFile
      summary: Replace a file atomically, for the sandbox's user
      description: Makes missing directories.
      parameters:
        - {name: mode, in: query, schema: {type: string, pattern: "^0?[0-7]{1,3}$", default: "644"}}
      requestBody:
        content: {application/octet-stream: {}}
      responses:
        "204": {description: It is written.}
        default: {$ref: "#/components/responses/Error"}
    delete:
      operationId: remove
      summary: Remove a file or an empty directory
      parameters:
        - {$ref: "#/components/parameters/User"}
        - {$ref: "#/components/parameters/Restricted"}
        - {name: recursive, in: query, description: "Remove whatever is there, if anything is.", schema: {type: boolean}}
      responses:
        "204": {description: It is gone.}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/content:
    parameters:
      - $ref: "#/components/parameters/ID"
      - $ref: "#/components/parameters/Path"
      - $ref: "#/components/parameters/User"
      - $ref: "#/components/parameters/Restricted"
    get:
      operationId: readContent
      summary: Stream a file, or part of one
      parameters:
        - {name: offset, in: query, schema: {type: integer}}
        - {name: length, in: query, description: "0 reads to the end.", schema: {type: integer}}
      responses:
        "200":
          description: Its content. If it fails part-way, the connection is broken.
          content: {application/octet-stream: {}}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: writeContent
      summary: Stream into a file, in place
      description: Makes missing directories, and follows a symlink. After a failure the file has what had arrived.
      parameters:
        - {name: mode, in: query, schema: {type: string, pattern: "^0?[0-7]{1,3}$"}}
        - {name: append, in: query, schema: {type: boolean}}
        - {name: chown, in: query, description: "Give the file to the user even if it exists.", schema: {type: boolean}}
        - {name: dropXattrs, in: query, description: "Remove the attributes whose names start with this.", schema: {type: string}}
        - {name: xattr, in: query, description: "user.NAME=VALUE", schema: {type: array, items: {type: string}}}
      requestBody:
        content: {application/octet-stream: {}}
      responses:
        "200": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/stat:
    parameters:
      - $ref: "#/components/parameters/ID"
      - $ref: "#/components/parameters/Path"
      - $ref: "#/components/parameters/User"
      - $ref: "#/components/parameters/Restricted"
    get:
      operationId: stat
      summary: Describe a file, and not what it links to
      responses:
        "200": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/dir:
    parameters:
      - $ref: "#/components/parameters/ID"
      - $ref: "#/components/parameters/Path"
      - $ref: "#/components/parameters/User"
      - $ref: "#/components/parameters/Restricted"
    get:
      operationId: list
      summary: List a directory
      parameters:
        - {name: depth, in: query, schema: {type: integer, minimum: 1, default: 1}}
      responses:
        "200":
          description: Its entries by name, each directory before its contents.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/FileInfo"}}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: mkdir
      summary: Make a directory and its parents
      description: If the path is taken, the error is exists.
      parameters:
        - {name: mode, in: query, schema: {type: string, pattern: "^0?[0-7]{1,3}$"}}
      responses:
        "201": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/move:
    parameters:
      - $ref: "#/components/parameters/ID"
      - $ref: "#/components/parameters/Path"
      - $ref: "#/components/parameters/User"
      - $ref: "#/components/parameters/Restricted"
    post:
      operationId: move
      summary: Rename a file or directory, and make its new parents
      parameters:
        - {name: to, in: query, required: true, schema: {type: string}}
      responses:
        "200": {$ref: "#/components/responses/FileInfo"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/watch:
    parameters:
      - $ref: "#/components/parameters/ID"
      - $ref: "#/components/parameters/Path"
      - $ref: "#/components/parameters/User"
      - $ref: "#/components/parameters/Restricted"
    post:
      operationId: watch
      summary: Stream the changes in a directory
      description: Each empty object in the request is answered by an event sync, after those of every change so far.
      parameters:
        - {name: recursive, in: query, schema: {type: boolean}}
        - {name: info, in: query, description: "Describe the file in each event.", schema: {type: boolean}}
      requestBody:
        content: {application/x-ndjson: {}}
      responses:
        "200":
          description: The watch is in place. The last line has end or error.
          content:
            application/x-ndjson:
              schema: {$ref: "#/components/schemas/WatchEvent"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/processes:
    parameters:
      - $ref: "#/components/parameters/ID"
    get:
      operationId: listProcesses
      summary: List running commands, and detached ones that ended lately
      responses:
        "200":
          description: The table, oldest first.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Process"}}
        default: {$ref: "#/components/responses/Error"}
    post:
      operationId: spawn
      summary: Start a detached command
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Command"}
      responses:
        "201":
          description: It is running.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Spawned"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/processes/{pid}:
    parameters:
      - $ref: "#/components/parameters/ID"
      - $ref: "#/components/parameters/PID"
    post:
      operationId: control
      summary: Resize, feed or signal a running command
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Control"}
      responses:
        "204": {description: It is done.}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/processes/{pid}/attach:
    parameters:
      - $ref: "#/components/parameters/ID"
      - $ref: "#/components/parameters/PID"
    post:
      operationId: attach
      summary: Follow a command to its end
      description: The request is an Attach, then Inputs, as for exec. Closing the connection leaves the command running.
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Attach"}
      responses:
        "200":
          description: Events, of which the first has pid, and the last exit or error.
          content:
            application/x-ndjson:
              schema: {$ref: "#/components/schemas/Event"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/usage:
    parameters:
      - $ref: "#/components/parameters/ID"
    get:
      operationId: usage
      summary: The guest's own account of its CPUs, memory and disk
      responses:
        "200":
          description: Sizes are in bytes.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Usage"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/archive:
    parameters: [{$ref: "#/components/parameters/ID"}, {$ref: "#/components/parameters/Path"}]
    get:
      operationId: copyOut
      summary: Read a file or directory as a tar, under its own last element
      responses:
        "200": {$ref: "#/components/responses/Tar"}
        default: {$ref: "#/components/responses/Error"}
    put:
      operationId: copyIn
      summary: Unpack a tar, for the sandbox's user
      description: It goes inside path if that is a directory or ends with a slash. Otherwise its one top entry is renamed to path.
      requestBody:
        required: true
        content: {application/x-tar: {}}
      responses:
        "204": {description: It is unpacked.}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/changes:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      operationId: listChanges
      summary: List what was changed in a writable project
      responses:
        "200":
          description: The changes, by the guest's own account.
          content:
            application/json:
              schema: {type: array, items: {$ref: "#/components/schemas/Change"}}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/changes/archive:
    parameters: [{$ref: "#/components/parameters/ID"}]
    get:
      operationId: exportChanges
      summary: Read those changes as a tar, in which .wh.NAME marks a deletion
      responses:
        "200": {$ref: "#/components/responses/Tar"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/ports:
    parameters: [{$ref: "#/components/parameters/ID"}]
    post:
      operationId: forward
      summary: Open a TCP port on the host that leads to the guest
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Port"}
      responses:
        "201":
          description: The port, with the address that it got.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Port"}
        default: {$ref: "#/components/responses/Error"}
  /v1/sandboxes/{id}/ports/{port}:
    parameters:
      - $ref: "#/components/parameters/ID"
      - {name: port, in: path, required: true, schema: {type: integer, minimum: 1, maximum: 65535}}
    get:
      operationId: dial
      summary: Turn this connection into one to a port in the guest
      parameters:
        - {name: Upgrade, in: header, required: true, schema: {const: tcp}}
      responses:
        "101": {description: The connection now carries the port's bytes.}
        default: {$ref: "#/components/responses/Error"}

components:
  parameters:
    ID: {name: id, in: path, required: true, description: "A sandbox's whole id, or its name.", schema: {type: string}}
    Path:
      name: path
      in: query
      required: true
      description: A path in the guest. A relative one starts at the sandbox's working directory.
      schema: {type: string}
    PID: {name: pid, in: path, required: true, description: A command's pid in the guest., schema: {type: integer}}
    User: {name: user, in: query, description: "Owns what is made, and is at home in ~. The default is the sandbox's.", schema: {type: string}}
    Restricted: {name: restricted, in: query, description: "Allow only what the user may do, not what root may.", schema: {type: boolean}}

  responses:
    FileInfo:
      description: The file.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/FileInfo"}
    Text:
      description: Lines of text.
      content: {text/plain: {}}
    Tar:
      description: A tar. If it fails part-way, the connection is broken.
      content: {application/x-tar: {}}
    Error:
      description: The request failed. A claim, fork or resume that the host cannot hold now is 429, with the code no_room.
      headers:
        Retry-After: {description: "With 429, the seconds to wait.", schema: {type: integer}}
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Error"}
    Sandbox:
      description: The sandbox.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/Sandbox"}
    Pools:
      description: A pool for each wanted template.
      content:
        application/json:
          schema: {type: array, items: {$ref: "#/components/schemas/Pool"}}

  schemas:
    Duration: {type: string, examples: [90s, 10m, 1h30m]}
    Bytes: {type: string, contentEncoding: base64}
    Env:
      oneOf:
        - {type: array, items: {type: string}, examples: [[KEY=value]]}
        - {type: object, additionalProperties: {type: string}, examples: [{KEY: value}]}
    Labels: {type: object, additionalProperties: {type: string}}
    OnTTL: {type: string, enum: [stop, pause], description: What happens when the time-to-live runs out.}
    Options:
      type: object
      description: Paths on the host are absolute. With none of these, a new sandbox sees nothing of the host and has no network.
      properties:
        lazy: {type: boolean, description: Start before a template with no pool is whole on the host.}
        noFill: {type: boolean, description: "With lazy, download only what is read."}
        env: {$ref: "#/components/schemas/Env", description: For on_restore and every command.}
        user: {type: string}
        workdir: {type: string}
        ports: {type: array, items: {$ref: "#/components/schemas/Port"}}
        allow: {type: array, items: {type: string}, description: "HOST, *.SUFFIX or a CIDR, each with an optional :PORT."}
        auditLog: {type: string, description: "A file for network decisions, in place of the host's log."}
        secrets: {type: array, items: {$ref: "#/components/schemas/Secret"}}
        inject: {type: array, items: {$ref: "#/components/schemas/Injection"}, description: A resume without it keeps what the sandbox had.}
        project: {type: string, description: "A directory to show at /project, read-only."}
        projectWritable: {type: boolean, description: Put a throwaway writable layer over the project.}
        allowHome: {type: boolean, description: Let the project be / or the home directory.}
        state: {type: string, description: The name of a lasting volume to attach at /state.}
        stateSize: {type: integer, description: "The size of a new volume, in bytes."}
        ttl: {$ref: "#/components/schemas/Duration"}
        onTTL: {$ref: "#/components/schemas/OnTTL"}
        name: {type: string, description: It serves as an id.}
        labels: {$ref: "#/components/schemas/Labels"}
    Fork:
      type: object
      allOf: [{$ref: "#/components/schemas/Options"}]
      properties:
        count: {type: integer, minimum: 1, maximum: 100, default: 1}
    Resume:
      type: object
      allOf: [{$ref: "#/components/schemas/Options"}]
      required: [ref]
      properties:
        ref: {type: string}
    Update:
      type: object
      properties:
        ttl: {$ref: "#/components/schemas/Duration"}
        onTTL: {$ref: "#/components/schemas/OnTTL"}
        revoke: {type: array, items: {type: string}, description: Entries to take off the allowlist.}
        allow: {type: array, items: {type: string}, description: Entries to add then.}
        close: {type: array, items: {type: string}, description: "Ports or addresses of the host, or else ports of the guest."}
        inject: {type: array, items: {$ref: "#/components/schemas/Injection"}, description: Replaces all injections. An empty list ends them.}
        ports: {type: array, items: {$ref: "#/components/schemas/Port"}}
    Stats:
      type: object
      description: Sizes are in bytes. memory is the VMM's proportional share, and privateMemory what no clone could share.
      required: [id, cpuNanos, cpus, memory, privateMemory, guestMemory, disk, guestDisk, received, sent]
      properties:
        id: {type: string}
        cpuNanos: {type: integer}
        cpus: {type: integer}
        memory: {type: integer}
        privateMemory: {type: integer}
        guestMemory: {type: integer}
        disk: {type: integer}
        guestDisk: {type: integer}
        received: {type: integer}
        sent: {type: integer}
    SnapshotOptions:
      type: object
      properties:
        tag: {type: string, description: "NAME:TAG on this host."}
        push: {type: string, description: A reference in any store.}
        signKey: {type: string, description: The absolute path of a private key.}
        includeSecrets: {type: boolean, description: Store it even if the guest has kept a copy of a secret.}
        includeProject: {type: boolean, description: Push it with its project's files.}
    Snapshot:
      type: object
      description: Sizes are in bytes. changed is memory, and stored what it adds to its template and the last snapshot.
      required: [id, changed, stored, uploaded, stoppedNanos]
      properties:
        id: {type: string}
        ref: {type: string}
        digest: {type: string}
        changed: {type: integer}
        stored: {type: integer}
        uploaded: {type: integer}
        stoppedNanos: {type: integer}
    Claim:
      type: object
      allOf: [{$ref: "#/components/schemas/Options"}]
      required: [template]
      properties:
        template: {type: string, description: A reference. It finds the pool with the same one.}
        warmDigest: {type: string, description: "Take only a waiting sandbox of this digest, or fail with not_warm."}
    Secret:
      type: object
      description: Appears at /run/secrets/ID. Give one of value, base64, file, env and command.
      required: [id]
      properties:
        id: {type: string}
        value: {type: string}
        base64: {$ref: "#/components/schemas/Bytes"}
        file: {type: string, description: "With ttl, it is read again before expiry."}
        env: {type: string, description: A variable of the daemon's environment.}
        command: {type: string, description: "Runs on the host, as the daemon's user, and with ttl again before expiry."}
        dir: {type: string, description: The command's working directory.}
        environ: {type: array, items: {type: string}, description: The command's environment. The default is the daemon's.}
        ttl: {$ref: "#/components/schemas/Duration"}
    Injection:
      type: object
      description: Sets a header on the guest's requests to one server. Give one of value, file, env and command, which are as in a Secret.
      required: [host, header]
      properties:
        host: {type: string, description: "NAME or *.SUFFIX, with an optional :PORT. The default is 443."}
        header: {type: string}
        prefix: {type: string, description: "It goes before the value, as it is."}
        value: {type: string}
        file: {type: string}
        env: {type: string}
        command: {type: string}
        dir: {type: string}
        environ: {type: array, items: {type: string}}
        ttl: {$ref: "#/components/schemas/Duration"}
    Port:
      type: object
      required: [guest]
      properties:
        address: {type: string, description: "HOST:PORT on the host. The default is a free port of 127.0.0.1."}
        guest: {type: integer, minimum: 1, maximum: 65535}
    TTL:
      type: object
      required: [ttl]
      properties:
        ttl: {$ref: "#/components/schemas/Duration"}
    Sandbox:
      type: object
      required: [id, template, digest, state, vmm, pid, vmmPid, started]
      properties:
        id: {type: string, description: Also the guest's hostname.}
        name: {type: string}
        labels: {$ref: "#/components/schemas/Labels"}
        template: {type: string}
        digest: {type: string}
        cachedTag: {type: boolean, description: The tag was used as cached; the store may have moved it.}
        state: {type: string, enum: [starting, warm, running, paused, failed]}
        cause: {type: string, enum: [ttl, memory, disk, panic, shutdown, killed, error], description: What ended one that failed.}
        reason: {type: string, description: "Why it failed, or why this host could not resume it."}
        console: {type: string, description: The last lines of its console then.}
        vmm: {type: string}
        pid: {type: integer, description: Its supervisor's.}
        vmmPid: {type: integer}
        started: {type: string, format: date-time}
        expires: {type: string, format: date-time}
        ports: {type: array, items: {$ref: "#/components/schemas/Port"}}
        onTTL: {$ref: "#/components/schemas/OnTTL"}
        paused: {type: string, format: date-time}
        allow: {type: array, items: {type: string}}
        phases: {type: array, items: {$ref: "#/components/schemas/Phase"}}
    Phase:
      type: object
      description: One part of the way to ready.
      required: [name, durationNanos]
      properties:
        name: {type: string}
        durationNanos: {type: integer}
    Pool:
      type: object
      required: [template, ready, size, idle, stale, hits, misses, failures]
      properties:
        template: {type: string}
        digest: {type: string, description: The version being served.}
        lazy: {type: boolean, description: Its pages come on demand.}
        ready: {type: boolean, description: The pool has been full once.}
        size: {type: integer}
        idle: {type: integer}
        stale: {type: integer, description: Idle sandboxes that a roll has yet to replace.}
        hits: {type: integer}
        misses: {type: integer}
        failures: {type: integer, description: "Sandboxes that could not be warmed, or died while they waited."}
        error: {type: string, description: Why the last warming or refresh failed.}
    Command:
      type: object
      required: [argv]
      properties:
        argv: {type: array, items: {type: string}, minItems: 1, description: No shell reads it.}
        env: {$ref: "#/components/schemas/Env"}
        user: {type: string}
        workdir: {type: string}
        stdin: {type: boolean, description: Inputs will carry data. Otherwise stdin is empty.}
        terminal: {$ref: "#/components/schemas/WindowSize"}
        maxOutput: {type: integer, description: Kill the command once it has written more bytes.}
        timeout: {$ref: "#/components/schemas/Duration"}
        tag: {type: string}
        existingWorkdir: {type: boolean, description: "Refuse a missing workdir, which would otherwise be made."}
        detach: {type: boolean, description: "Let it outlive the connection, and keep its output."}
        openStdin: {type: boolean, description: "Give it an input that is fed by its pid."}
        pid: {type: boolean, description: "Send the pid as the first event, as for a detached command."}
    WindowSize:
      type: object
      required: [rows, cols]
      properties:
        rows: {type: integer}
        cols: {type: integer}
    Input:
      type: object
      additionalProperties: false
      properties:
        data: {$ref: "#/components/schemas/Bytes"}
        eof: {type: boolean, description: "Ends stdin, while signals may still follow."}
        signal: {type: integer, description: A Linux signal's number.}
        resize: {$ref: "#/components/schemas/WindowSize"}
    Event:
      type: object
      description: One with no field is a heartbeat.
      properties:
        pid: {type: integer}
        stdout: {$ref: "#/components/schemas/Bytes"}
        stderr: {$ref: "#/components/schemas/Bytes"}
        exit: {$ref: "#/components/schemas/Exit"}
        error: {$ref: "#/components/schemas/Error"}
    Exit:
      type: object
      required: [code]
      properties:
        code: {type: integer, description: "The status, or 128 plus the signal that ended the command."}
        outOfMemory: {type: boolean}
        diskFull: {type: boolean}
        signal: {type: integer, description: "The one that ended it."}
        timedOut: {type: boolean}
        oomKilled: {type: string, description: "The last of its processes that was killed for lack of memory."}
    Spawned:
      type: object
      required: [pid]
      properties:
        pid: {type: integer}
    Attach:
      type: object
      properties:
        replay: {type: boolean, description: "Begin with the last 256 KiB that a detached command wrote."}
        noFollow: {type: boolean, description: "End after that, with a zero exit."}
        stdin: {type: boolean, description: "Inputs will carry data."}
        maxOutput: {type: integer}
    Control:
      type: object
      description: Its fields apply in this order.
      properties:
        resize: {$ref: "#/components/schemas/WindowSize"}
        data: {$ref: "#/components/schemas/Bytes"}
        eof: {type: boolean}
        signal: {type: integer}
        group: {type: boolean, description: "Signal the process group, not the process alone."}
    Process:
      type: object
      required: [pid, argv, workdir, started]
      properties:
        pid: {type: integer}
        argv: {type: array, items: {type: string}}
        env: {type: array, items: {type: string}}
        user: {type: string}
        workdir: {type: string}
        tag: {type: string}
        start: {type: boolean, description: "It is the recipe's start command."}
        detached: {type: boolean}
        terminal: {type: boolean}
        started: {type: string, format: date-time}
        ended: {type: string, format: date-time}
        exit: {$ref: "#/components/schemas/Exit"}
        oomKilled: {type: string, description: "The last of its processes that was killed for lack of memory."}
    Usage:
      type: object
      required: [cpus, cpuBusyNanos, cpuIdleNanos, memory, memoryAvailable, memoryCached, disk, diskUsed]
      properties:
        cpus: {type: integer}
        cpuBusyNanos: {type: integer, description: "Summed over all CPUs since the template booted."}
        cpuIdleNanos: {type: integer}
        memory: {type: integer}
        memoryAvailable: {type: integer}
        memoryCached: {type: integer}
        disk: {type: integer, description: "The writable disk, without the image."}
        diskUsed: {type: integer}
    FileInfo:
      type: object
      required: [path, type, mode, size, modTime, uid, gid, owner, group]
      properties:
        path: {type: string}
        type: {type: string, enum: [file, dir, symlink, device, pipe, socket]}
        mode: {type: integer, description: "As chmod takes it."}
        size: {type: integer}
        modTime: {type: string, format: date-time}
        uid: {type: integer}
        gid: {type: integer}
        owner: {type: string}
        group: {type: string}
        link: {type: string, description: "A symlink's text."}
        target: {type: string, description: "Where it leads in the end, unless it dangles."}
        targetType: {type: string, enum: [file, dir, symlink, device, pipe, socket]}
        targetMode: {type: integer}
        xattrs: {type: object, additionalProperties: {type: string}, description: "Those whose names start with user."}
    FileEvent:
      type: object
      required: [op]
      properties:
        op: {type: string, enum: [create, write, remove, rename, chmod, sync]}
        path: {type: string, description: "Relative to the watched directory."}
        info: {$ref: "#/components/schemas/FileInfo"}
    WatchEvent:
      type: object
      description: One with no field is a heartbeat.
      properties:
        event: {$ref: "#/components/schemas/FileEvent"}
        end: {type: boolean, description: "The directory itself is gone."}
        error: {$ref: "#/components/schemas/Error"}
    Room:
      type: object
      description: Memory and disk are in bytes.
      required: [sandboxes, cpus, memory, disk, overcommit]
      properties:
        sandboxes: {$ref: "#/components/schemas/Resource"}
        cpus: {$ref: "#/components/schemas/Resource"}
        memory: {$ref: "#/components/schemas/Resource"}
        disk: {$ref: "#/components/schemas/Resource"}
        overcommit: {type: number, description: A sandbox counts as at least its guest's memory divided by this.}
    Resource:
      type: object
      required: [limit, used, waiting, free]
      properties:
        limit: {type: integer, description: "The configured one, or what the machine leaves for sandboxes if that is less. -1 is none."}
        used: {type: integer, description: By sandboxes that have a user.}
        waiting: {type: integer, description: By sandboxes in pools.}
        free: {type: integer, description: "What a start can have, with waiting, which gives way. -1 if there is no limit."}
    Change:
      type: object
      required: [path, kind]
      properties:
        path: {type: string, description: Relative to /project.}
        kind: {type: string, enum: [added, modified, deleted]}
        dir: {type: boolean}
    Error:
      type: object
      required: [code, message]
      properties:
        code:
          type: string
          enum: [invalid, no_sandbox, no_room, stopped, paused, not_warm, volume_in_use, conflict, refused, output_limit, incompatible, untrusted, no_template,
            store_denied, temporary, no_process, disk_full, no_file, exists, permission, port_closed, failed]
        message: {type: string}
