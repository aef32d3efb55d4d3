// Drives a gateway with E2B's JavaScript SDK. e2e/gatesdk_test.go runs it.
import assert from 'node:assert/strict'
import { CommandExitError, FileNotFoundError, type FilesystemEvent, Sandbox, TimeoutError } from 'e2b'

const patient = { timeoutMs: 300_000, requestTimeoutMs: 300_000 }
const box: Sandbox = await Sandbox.create({ ...patient, envs: { WHO: 'node' }, metadata: { 'a b': '50% +é' } })

assert.equal((await box.commands.run('echo "$WHO in $PWD"', patient)).stdout, 'node in /home/user\n')
await assert.rejects(box.commands.run('exit 3', patient), (e: unknown) => e instanceof CommandExitError && e.exitCode === 3)
await assert.rejects(box.commands.run('sleep 999', { timeoutMs: 1000 }), TimeoutError)

const cat = await box.commands.run('cat', { ...patient, background: true, stdin: true })
await box.commands.sendStdin(cat.pid, 'fed')
await box.commands.closeStdin(cat.pid)
assert.equal((await cat.wait()).stdout, 'fed')

let screen = ''
const terminal = await box.pty.create({ ...patient, cols: 91, rows: 27, onData: (data: Uint8Array): void => void (screen += Buffer.from(data)) })
await box.pty.sendInput(terminal.pid, Buffer.from('stty size; exit\n'))
await terminal.wait()
assert.match(screen, /27 91/)

await box.files.makeDir('dir')
const first = Promise.withResolvers<FilesystemEvent>()
const watch = await box.files.watchDir('dir', first.resolve, patient)
await box.files.write([{ path: 'dir/one', data: 'é' }, { path: 'dir/deep/two', data: new Blob(['2']) }])
assert.deepEqual([(await first.promise).type, (await first.promise).name], ['create', 'one'])
await watch.stop()
assert.deepEqual((await box.files.list('dir', { depth: 2 })).map((entry): string => entry.path), ['deep', 'deep/two', 'one'].map((name): string => `/home/user/dir/${name}`))
assert.equal((await box.files.getInfo('dir/one')).size, 2)
assert.equal(await (await fetch(await box.downloadUrl('dir/one'))).text(), 'é')
await assert.rejects(box.files.read('missing'), FileNotFoundError)

assert.equal(await box.pause(), true)
assert.equal(await box.isRunning(), false)
const paused = await Sandbox.list({ query: { state: ['paused'], metadata: { 'a b': '50% +é' } } }).nextItems()
assert.deepEqual(paused.map((info): string => info.sandboxId), [box.sandboxId])
assert.equal(await (await Sandbox.connect(box.sandboxId, patient)).files.read('dir/deep/two'), '2')

const sleeper = await box.commands.run('sleep 999', { ...patient, background: true })
const ended: Promise<void> = assert.rejects(sleeper.wait(), TimeoutError)
await box.kill()
await ended
assert.equal(await Sandbox.kill(box.sandboxId), false)
