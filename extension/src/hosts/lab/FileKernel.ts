/** Answers what a tape file's bundle had no room for, from a kernel that loads the file. */

import { PathExt } from "@jupyterlab/coreutils";
import type { ServiceManager, Session } from "@jupyterlab/services";
import type { Host } from "../../viewer/index.tsx";

/** The kernel starts in the file's folder. No module that came with the file may be imported from there. */
const SET_UP = `import sys
sys.path[:] = filter(None, sys.path)
from nbtensor.jupyter.file_requests import reply`;

export class FileKernel implements Host {
  private readonly services: ServiceManager.IManager;
  private readonly path: string;
  private session: Promise<Session.ISessionConnection> | undefined;

  constructor(services: ServiceManager.IManager, path: string) {
    this.services = services;
    this.path = path;
  }

  readonly request: Host["request"] = async (kind, request) => {
    const message = JSON.stringify({ path: PathExt.basename(this.path), kind, request });
    // A string in JSON is also one in Python.
    const user_expressions = { reply: `reply(${JSON.stringify(message)})` };
    const { kernel } = await this.started();
    const run = kernel?.requestExecute({
      code: SET_UP,
      silent: true,
      stop_on_error: false,
      user_expressions,
    });
    const content = Object((await run?.done)?.content);
    const { status, data, evalue } = content.user_expressions?.reply ?? content;
    if (status !== "ok") throw new Error(evalue ?? "it has gone");
    return data["application/json"].answer;
  };

  shutDown(): void {
    this.session?.then((session) => session.shutdown()).catch(() => {});
    this.session = undefined;
  }

  private started(): Promise<Session.ISessionConnection> {
    if (!this.session) {
      // The server has one session for each path, so a page that is reloaded finds its kernel again.
      const [path, name] = [`${this.path} (viewer)`, PathExt.basename(this.path)];
      const starting = this.services.sessions.startNew({ path, name, type: "nbtape", kernel: {} });
      const forget = () => {
        if (this.session === starting) this.session = undefined;
      };
      this.session = starting;
      starting.then((session) => session.disposed.connect(forget), forget);
    }
    return this.session;
  }
}
