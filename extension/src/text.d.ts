declare module "*?text" {
  const text: string;
  export default text;
}

declare module "course:" {
  const files: Record<string, string>;
  export default files;
}

/** A digest of the viewer's sources and dependencies. */
declare const BUILD: string;
