import { cell } from "./cell.ts";
import { course } from "./course.ts";
import { file } from "./file.ts";
import { prepare } from "./prepare.ts";

export default [cell, course, file, prepare];
