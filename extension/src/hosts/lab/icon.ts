import { LabIcon } from "@jupyterlab/ui-components";

/** Nabla. JupyterLab's themes colour whatever has the class. */
export const icon = new LabIcon({
  name: "nbtensor:nabla",
  svgstr:
    '<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 16 16">' +
    '<path class="jp-icon3" fill="#616161" fill-rule="evenodd" ' +
    'd="M1.5 2h13L8 14.5zM5.2 4l3.5 6.8L12.2 4z"/></svg>',
});
