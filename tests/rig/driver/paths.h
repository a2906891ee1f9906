/* Which pretend node a process is on, and where that node's files are. */

static const char *node_name(void) {
    const char *names[] = {"SIM_NODE", "PMI_HOSTNAME", "SLURMD_NODENAME"};
    for (int i = 0; i < 3; i++) {
        const char *name = getenv(names[i]);
        if (name && !strncmp(name, "node", 4)) return name;
    }
    return "node1";
}

static const char *node_path(const char *name, char *out) {
    snprintf(out, 4096, "%s/%s/%s", getenv("SIM_DIR"), node_name(), name);
    return out;
}
#define NODE_PATH(name) node_path(name, (char[4096]){0})
