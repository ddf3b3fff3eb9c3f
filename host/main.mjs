// Starts the fleetrun on PATH, or else the release that this commit pins, or else what scripts/binary gives.
// A `run:` step cannot stand in: only actions are given the artifact token.
import { execFileSync, spawn } from "node:child_process";
import { createHash } from "node:crypto";
import fs from "node:fs";
import os from "node:os";
import path from "node:path";
import process from "node:process";
import { fileURLToPath } from "node:url";
import { gunzipSync } from "node:zlib";

/** @returns {string} */
function obtain() {
  /** @type {{address: string | null, checksums: Record<string, string>}} */
  const release = JSON.parse(fs.readFileSync(new URL("release.json", import.meta.url), "utf8"));
  const name = `fleetrun-${process.platform}-${process.arch}.gz`;
  const checksum = release.checksums[name];
  if (!checksum) {
    const script = fileURLToPath(new URL("../scripts/binary", import.meta.url));
    return execFileSync("bash", [script], { encoding: "utf8", stdio: ["ignore", "pipe", "inherit"] }).trim();
  }
  const program = path.join(process.env.RUNNER_TEMP ?? fs.mkdtempSync(path.join(os.tmpdir(), "fleetrun-")), `fleetrun-${checksum}`);
  if (!fs.existsSync(program)) {
    // Node's own `fetch` ignores the proxy variables.
    const flags = ["--fail", "--silent", "--show-error", "--location", "--retry", "5", "--retry-all-errors", "--max-time", "300"];
    execFileSync("curl", [...flags, "--create-dirs", "--output", `${program}.gz`, `${release.address}/${name}`], { stdio: ["ignore", "ignore", "inherit"] });
    const archive = fs.readFileSync(`${program}.gz`);
    if (createHash("sha256").update(archive).digest("hex") !== checksum) {
      throw new Error(`${name} does not have its pinned checksum`);
    }
    fs.writeFileSync(program, gunzipSync(archive), { mode: 0o755 });
  }
  return program;
}

/** @param {unknown} error */
function giveUp(error) {
  process.stdout.write(`::error::Cannot start fleetrun: ${error instanceof Error ? error.message : error}\n`);
  process.exitCode = 2;
}

/** @param {string} program */
function start(program) {
  const child = spawn(program, ["action"], { stdio: "inherit" });
  /** @type {NodeJS.Signals[]} */
  const forwarded = ["SIGINT", "SIGTERM"];
  for (const signal of forwarded) {
    process.on(signal, () => child.kill(signal));
  }
  child.on("error", giveUp);
  child.on("exit", (/** @type {number | null} */ code) => {
    process.exitCode = code ?? 1;
  });
}

const folders = (process.env.PATH ?? "").split(path.delimiter).filter((folder) => path.isAbsolute(folder));
const installed = folders.map((folder) => path.join(folder, "fleetrun")).find((file) => fs.existsSync(file));
try {
  start(installed ?? obtain());
} catch (error) {
  giveUp(error);
}
