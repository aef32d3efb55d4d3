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
      summary: List running sandboxes and those that failed lately, oldest first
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
        Closing the connection kills the command's process group.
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
      summary: Read a file of up to 64 MiB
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
      description: Makes missing directories. Without a Content-Length the limit is 64 MiB.
      parameters:
        - {name: mode, in: query, schema: {type: string, pattern: "^0?[0-7]{1,3}$", default: "644"}}
      requestBody:
        content: {application/octet-stream: {}}
      responses:
        "204": {description: It is written.}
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
      summary: Open a TCP port on the host that leads to the guest's loopback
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
      summary: Turn this connection into one to a port on the guest's loopback
      parameters:
        - {name: Upgrade, in: header, required: true, schema: {const: tcp}}
      responses:
        "101": {description: The connection now carries the port's bytes.}
        default: {$ref: "#/components/responses/Error"}

components:
  parameters:
    ID: {name: id, in: path, required: true, description: A sandbox's whole id., schema: {type: string}}
    Path:
      name: path
      in: query
      required: true
      description: A path in the guest. A relative one starts at the sandbox's working directory.
      schema: {type: string}

  responses:
    Text:
      description: Lines of text.
      content: {text/plain: {}}
    Tar:
      description: A tar. If it fails part-way, the connection is broken.
      content: {application/x-tar: {}}
    Error:
      description: The request failed.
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
    Claim:
      type: object
      description: Paths on the host are absolute. With only a template, the sandbox sees nothing of the host and has no network.
      required: [template]
      properties:
        template: {type: string, description: A reference. It finds the pool with the same one.}
        warmDigest: {type: string, description: "Take only a waiting sandbox of this digest, or fail with not_warm."}
        lazy: {type: boolean, description: Start before a template with no pool is whole on the host.}
        noFill: {type: boolean, description: "With lazy, download only what is read."}
        env: {type: array, items: {type: string}, description: "KEY=VALUE, for on_restore and every command."}
        user: {type: string}
        workdir: {type: string}
        ports: {type: array, items: {$ref: "#/components/schemas/Port"}}
        allow: {type: array, items: {type: string}, description: "HOST, *.SUFFIX or a CIDR, each with an optional :PORT."}
        auditLog: {type: string, description: "A file for network decisions, in place of the host's log."}
        secrets: {type: array, items: {$ref: "#/components/schemas/Secret"}}
        project: {type: string, description: "A directory to show at /project, read-only."}
        projectWritable: {type: boolean, description: Put a throwaway writable layer over the project.}
        allowHome: {type: boolean, description: Let the project be / or the home directory.}
        state: {type: string, description: The name of a lasting volume to attach at /state.}
        stateSize: {type: integer, description: "The size of a new volume, in bytes."}
        ttl: {$ref: "#/components/schemas/Duration"}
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
        template: {type: string}
        digest: {type: string}
        cachedTag: {type: boolean, description: The tag was used as cached; the store may have moved it.}
        state: {type: string, enum: [starting, warm, running, failed]}
        reason: {type: string, description: Why it failed.}
        vmm: {type: string}
        pid: {type: integer, description: Its supervisor's.}
        vmmPid: {type: integer}
        started: {type: string, format: date-time}
        expires: {type: string, format: date-time}
        ports: {type: array, items: {$ref: "#/components/schemas/Port"}}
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
        env: {type: array, items: {type: string}}
        user: {type: string}
        workdir: {type: string}
        stdin: {type: boolean, description: Inputs will carry data. Otherwise stdin is empty.}
        terminal: {$ref: "#/components/schemas/WindowSize"}
        maxOutput: {type: integer, description: Kill the command once it has written more bytes.}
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
          enum: [invalid, no_sandbox, stopped, not_warm, volume_in_use, output_limit, incompatible, untrusted, no_template,
            store_denied, temporary, no_file, permission, port_closed, failed]
        message: {type: string}
