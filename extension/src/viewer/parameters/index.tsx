import type { Feature } from "../feature.ts";
import { useRequest } from "../useRequest.ts";

/** From nbtensor/view/parameters.py. A norm is null where there was none, or it was not kept. */
interface Row {
  name: string;
  gradient: string | null;
  optimizer: string | null;
  update: string | null;
  verdict: string;
  /** Whether it is meant to learn, and does not. */
  fault: boolean;
}

declare module "../model/scene.ts" {
  interface Scene {
    /** Whether a module with parameters ran, or an optimiser stepped. Older scenes do not say. */
    hasParameters?: boolean;
  }
}

declare module "../model/host.ts" {
  interface Requests {
    parameters: { request: object; answer: { summary: string; rows: Row[] } };
  }
}

function ParametersTab() {
  const { answer, error } = useRequest("parameters", {});
  if (error) return <p class="nbt-failure">{error}</p>;
  if (!answer) return <p class="nbt-hint">Following each parameter…</p>;
  const rows = [...answer.rows].sort((a, b) => Number(b.fault) - Number(a.fault));
  return (
    <>
      <p class="nbt-hint">{answer.summary}.</p>
      {rows.length > 0 && (
        <table class="nbt-parameters" aria-label="Parameters">
          <thead>
            <tr>
              <th scope="col">Parameter</th>
              <th scope="col">Verdict</th>
              <th scope="col">Gradient norm</th>
              <th scope="col">Update norm</th>
              <th scope="col">Optimiser</th>
            </tr>
          </thead>
          <tbody>
            {rows.map((row, at) => (
              <tr key={at} data-fault={row.fault}>
                <th scope="row">{row.name}</th>
                <td class="nbt-parameter-verdict">{row.verdict}</td>
                <td class="nbt-parameter-norm">{row.gradient ?? "–"}</td>
                <td class="nbt-parameter-norm">{row.update ?? "–"}</td>
                <td>{row.optimizer ?? "–"}</td>
              </tr>
            ))}
          </tbody>
        </table>
      )}
    </>
  );
}

export const parameters: Feature = {
  tab: {
    name: "Parameters",
    Panel: ParametersTab,
    isOffered: (state) => state.tape.scene.hasParameters === true,
  },
};
