interface Props {
  icon: string;
  name: string;
  /** The key that does the same. */
  hint?: string;
  /** Makes it look disabled. A really disabled button would lose the focus, and the arrow keys would stop. */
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
