interface Props {
  icon: string;
  name: string;
  /** The key that does the same. */
  hint?: string;
  /** It has nothing left to do. Disabling it would drop the focus, and the arrow keys with it. */
  spent?: boolean;
  act: () => void;
}

export function IconButton({ icon, name, hint, spent, act }: Props) {
  const title = hint ? `${name} (${hint})` : name;
  return (
    <button type="button" class="nbt-button" aria-label={name} title={title} data-spent={spent} onClick={act}>
      <span class="nbt-icon" data-icon={icon} />
    </button>
  );
}
