const WHY_MISSING: Record<string, string> = {
  "not kept": "This tensor was not kept.",
  "no data": "This tensor has a shape but no data.",
  uninitialised: "This tensor is uninitialised: nothing has written to it yet.",
  empty: "This tensor is empty.",
};

export function Missing({ reason }: { reason: string }) {
  return <p class="nbt-hint">{WHY_MISSING[reason] ?? `A ${reason} tensor cannot be drawn.`}</p>;
}
